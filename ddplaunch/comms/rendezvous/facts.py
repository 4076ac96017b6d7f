"""Gather what this member will tell the lead."""

import os

from ddplaunch.detect import interfaces
from ddplaunch.detect.interfaces import Setting
from ddplaunch.detect.torch_facts import torch_version
from ddplaunch.plan.members import Member
from ddplaunch.plan.network import is_routable
from ddplaunch.plan.prepare import Setup


def describe_member(setup: Setup) -> Member:
    launch, options, env = setup.launch, setup.options, setup.env
    interface = None
    if options.network.interface:
        interface = Setting(
            options.network.sources["interface"], ",".join(options.network.interface)
        )
    elif options.network.local_addr:
        address = next(
            iter(interfaces.resolve(options.network.local_addr)), options.network.local_addr
        )
        interface = Setting(options.network.sources["local_addr"], address)
    elif env.get("GLOO_SOCKET_IFNAME"):
        interface = Setting("GLOO_SOCKET_IFNAME", env["GLOO_SOCKET_IFNAME"])
    master = options.network.master_addr
    addressed = interfaces.read_interfaces()
    cards = [card for card in addressed if card.running]
    # Virtual machines restored from one snapshot differ in nothing but their addresses.
    first_address = next((each.address for each in cards if is_routable(each.address)), "")
    return Member(
        host=setup.host,
        network_id=f"{interfaces.network_id()}/{first_address}",
        token=os.urandom(16).hex(),
        size=launch.size,
        gpus=[device.gpu_id for device in setup.local.devices],
        writer=launch.writer,
        whole_node=launch.whole_node,
        node_rank=launch.node_rank,
        rank=launch.rank,
        local_rank=launch.local_rank,
        world_size=launch.world_size,
        torch=torch_version(),
        backend=options.placement.backend,
        may_share_gpus=bool(options.placement.devices),
        problem=str(setup.problem) if setup.problem else None,
        gpu_pool=sum(device.pool for device in setup.local.devices),
        node_rank_is_wish=launch.whole_node and options.network.rdzv_backend != "static",
        interfaces=cards,
        addressed=[card.name for card in addressed],
        interface_choice=interface,
        nccl_choice=interfaces.nccl_interface_setting(env),
        address_choice=Setting(options.network.sources["master_addr"], master) if master else None,
    )
