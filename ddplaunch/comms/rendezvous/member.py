"""Run a member's side of the rendezvous, once it has a link to the lead."""

import asyncio
import contextlib
import os

from ddplaunch import __version__
from ddplaunch.base import wire
from ddplaunch.base.debug import debug
from ddplaunch.base.errors import LaunchError, error_of_status
from ddplaunch.comms import protocol
from ddplaunch.comms.protocol import Greeting, Hello, Met, Probe, Refusal, Welcome
from ddplaunch.comms.rendezvous import sockets
from ddplaunch.comms.rendezvous.link import Link, LinkLost
from ddplaunch.comms.rendezvous.probe import run_probe
from ddplaunch.comms.rendezvous.secret import FIX, is_proved, proof
from ddplaunch.detect import interfaces
from ddplaunch.detect.interfaces import Setting, source_address
from ddplaunch.detect.torch_facts import torch_version
from ddplaunch.plan.members import Member
from ddplaunch.plan.network import is_routable
from ddplaunch.plan.prepare import Setup


class OtherSecret(LaunchError):
    """The lead has turned this member away, and still waits for it."""


def describe_member(setup: Setup) -> Member:
    launch, env = setup.launch, setup.env
    network, placement = setup.options.network, setup.options.placement
    interface = None
    if network.interface:
        interface = Setting(network.sources["interface"], ",".join(network.interface))
    elif network.local_addr:
        address = next(iter(interfaces.resolve(network.local_addr)), network.local_addr)
        interface = Setting(network.sources["local_addr"], address)
    elif env.get("GLOO_SOCKET_IFNAME"):
        interface = Setting("GLOO_SOCKET_IFNAME", env["GLOO_SOCKET_IFNAME"])
    master = network.master_addr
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
        backend=placement.backend,
        may_share_gpus=bool(placement.devices or placement.pack),
        problem=str(setup.problem) if setup.problem else None,
        gpu_pool=sum(device.pool for device in setup.local.devices),
        node_rank_is_wish=launch.whole_node and network.rdzv_backend != "static",
        interfaces=cards,
        addressed=[card.name for card in addressed],
        interface_choice=interface,
        nccl_choice=interfaces.nccl_interface_setting(env),
        address_choice=Setting(network.sources["master_addr"], master) if master else None,
    )


async def introduce(link: Link, greeting: Greeting, me: Member, secret: str) -> None:
    """Introduce `me` to the lead. Each side proves that it knows the secret without sending it."""
    routes = {address: source_address(address) for address in greeting.addresses or ()}
    member = wire.encode(me._replace(routes=routes)).decode()
    ours, nonce = proof(secret, greeting.nonce), os.urandom(16).hex()
    link.send(Hello(protocol.VERSION, __version__, me.host, member, ours, nonce))
    answer = await receive(link)
    if not isinstance(answer, Welcome) or not is_proved(answer.proof, secret, nonce):
        raise OtherSecret(f"the lead and {me.host} have different secrets. {FIX}")


async def attach_keepalive(link: Link, me: Member, secret: str, identity: str) -> None:
    try:
        address, port = link.socket.getpeername()[:2]
        second = await sockets.connect(address, port, sockets.ANSWER_S)
        greeting = await sockets.await_greeting(second, identity)
    except (OSError, sockets.NoAnswer) as error:
        debug(f"cannot open the keepalive connection: {error!r}")
        return  # The lead is leaving, and the link says why.
    second.send(protocol.KeepaliveOf(me.token, proof(secret, greeting.nonce)))
    link.keepalive = second.into_keepalive()


async def await_meeting(link: Link, host: str, identity: str) -> Met:
    """Run the lead's network tests until it says that all have met, or raise its refusal."""

    async def test(probe: Probe) -> None:
        link.send(await run_probe(probe, host, identity))

    with contextlib.ExitStack() as cleanup:
        # Tests run beside this loop, so that an error from the lead is heard at once.
        while isinstance(message := await receive(link), Probe):
            cleanup.callback(asyncio.ensure_future(test(message)).cancel)
    if isinstance(message, Refusal):
        raise error_of_status(message.status, message.text)
    assert isinstance(message, Met)
    return message


async def receive(link: Link) -> object:
    try:
        return await link.receive()
    except LinkLost:
        raise LaunchError(
            "the lead left during the rendezvous. See its log, then start again."
        ) from None
