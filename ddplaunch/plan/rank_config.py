"""Decide all that one rank is told: its configuration, and the variables that say the same."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from ddplaunch.base.options import Recovery
from ddplaunch.base.ranges import compress_counts
from ddplaunch.base.wire import record
from ddplaunch.detect.machine import VISIBILITY_VARIABLES
from ddplaunch.plan.assign import Assignment, Layout, NetworkVerdict, pooled_gpu_id
from ddplaunch.plan.devices import RankDevice
from ddplaunch.plan.prepare import RUN_ID_VARIABLE, Setup, thread_variables
from ddplaunch.plan.shape import Launch
from ddplaunch.schedulers.interface import RankPlace
from ddplaunch.schedulers.torchrun import ADDED_VARIABLE

CONFIG_VARIABLE = "DDPLAUNCH_INTERNAL_RANK"


@record
class RankConfig(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node_rank: int
    num_nodes: int
    gpu: int | None
    gpu_id: str | None  # equal for two ranks of a node exactly when they share a GPU
    gpu_is_named: bool  # by the user, as with --devices
    backend: str
    no_nccl: str | None  # why NCCL cannot span the world
    master_addr: str
    master_port: int
    interface: str | None
    networks: Sequence[NetworkVerdict]
    run_id: str
    launch_id: str
    restart_count: int
    requeues: int
    recovery: Recovery
    debug: bool
    visibility: Sequence[str | None]  # the variables that list GPUs, as they were planned with
    agent_socket: str | None  # the name of its agent's control socket


def given_run_id(launch: Launch) -> str | None:
    """Return the scheduler's or launcher's run id, or None if the ranks must agree on one."""
    theirs = launch.given and launch.given.run_id
    return launch.allocation.run_id() or (theirs if theirs and theirs != "none" else None)


def assignment_as_given(setup: Setup, run_id: str) -> Assignment:
    """Build an assignment from torchrun's variables alone, since there is no rendezvous."""
    launch, options, local = setup.launch, setup.options, setup.local
    given = launch.given
    assert given is not None
    local_rank = given.local_rank or 0
    on_node = given.local_world_size or local_rank + 1
    nodes = given.num_nodes or max(1, given.world_size // on_node)
    node_rank = given.rank // on_node if given.node_rank is None else given.node_rank
    node_ranks = range(given.rank - local_rank, given.rank - local_rank + on_node)
    devices = options.placement.devices or (local.devices[0].gpu,)
    no_nccl = None
    if local.devices[0].gpu is None or None in devices:
        no_nccl = "ranks are on the CPU"
    elif len(set(devices)) < len(devices):
        no_nccl = "ranks share a GPU"
    backend = options.placement.backend or ("gloo" if no_nccl else "nccl")
    layout = Layout(
        ranks=[given.rank],
        node_ranks=node_ranks,
        node_rank=node_rank,
        num_nodes=nodes,
        world_size=given.world_size,
        ranks_per_node=compress_counts([on_node] * nodes),
        backend=backend,
        no_nccl=no_nccl,
    )
    return Assignment(
        layout=layout,
        address=launch.lead_host or "",
        port=launch.ports[0],
        interface=setup.env.get("GLOO_SOCKET_IFNAME"),
        variables={},
        run_id=run_id,
        launch_id=given.run_id or "",
    )


def plan_configs(
    setup: Setup, assignment: Assignment, attempt: int, agent_socket: str | None = None
) -> list[RankConfig]:
    options, local = setup.options, setup.local
    layout = assignment.layout
    return [
        RankConfig(
            rank=rank,
            world_size=layout.world_size,
            local_rank=layout.node_ranks.index(rank),
            local_world_size=len(layout.node_ranks),
            node_rank=layout.node_rank,
            num_nodes=layout.num_nodes,
            gpu=layout.gpu_pick if device.pool else device.gpu,
            gpu_id=pooled_gpu_id(layout.gpu_pick, device.gpu_id) if device.pool else device.gpu_id,
            gpu_is_named=bool(options.placement.devices),
            backend=layout.backend,
            no_nccl=layout.no_nccl,
            master_addr=assignment.address,
            master_port=assignment.port,
            interface=assignment.interface,
            networks=assignment.networks,
            run_id=assignment.run_id,
            launch_id=assignment.launch_id,
            restart_count=attempt,
            requeues=setup.launch.allocation.requeues,
            recovery=options.recovery,
            debug=options.logging.debug,
            visibility=[setup.env.get(name) for name in VISIBILITY_VARIABLES],
            agent_socket=agent_socket,
        )
        for rank, device in zip(layout.ranks, local.devices, strict=True)
    ]


def rank_variables(
    setup: Setup, config: RankConfig, device: RankDevice, assignment: Assignment
) -> dict[str, str]:
    """Return all of torchrun's variables, and the scheduler's rewritten to agree with them."""
    options, env, layout = setup.options, setup.env, assignment.layout
    # Scripts use LOCAL_RANK, and the scheduler's equivalent, as a device index.
    local_rank = config.local_rank if config.gpu is None else config.gpu
    variables: dict[str, object] = {
        "RANK": config.rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": config.node_rank,
        "ROLE_RANK": config.rank,
        "ROLE_NAME": options.startup.role,
        "WORLD_SIZE": config.world_size,
        "LOCAL_WORLD_SIZE": config.local_world_size,
        "GROUP_WORLD_SIZE": config.num_nodes,
        "ROLE_WORLD_SIZE": config.world_size,
        "MASTER_ADDR": config.master_addr,
        "MASTER_PORT": config.master_port,
        RUN_ID_VARIABLE: config.run_id,
        "TORCHELASTIC_RUN_ID": config.launch_id,
        "TORCHELASTIC_RESTART_COUNT": config.restart_count,
        "TORCHELASTIC_MAX_RESTARTS": options.recovery.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_ERROR_FILE": os.devnull,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": env.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
        **assignment.variables,
    }
    if device.narrowed:
        variables[device.narrowed[0]] = device.narrowed[1]
    if device.gpu is None and config.world_size > 1:
        # Without it, accelerate's CPU ranks connect and then each trains alone.
        variables["ACCELERATE_USE_CPU"] = env.get("ACCELERATE_USE_CPU", "true")
    added = {name: variables[name] for name in assignment.variables}
    defaults = thread_variables(setup.local) | {"ACCELERATE_USE_CPU": "true"}
    added |= {name: value for name, value in defaults.items() if name not in env}
    variables[ADDED_VARIABLE] = "\n".join(f"{name}={value}" for name, value in added.items())
    place = RankPlace(
        rank=config.rank,
        local_rank=local_rank,
        world_size=config.world_size,
        node_ranks=layout.node_ranks,
        ranks_per_node=layout.ranks_per_node,
        node_rank=config.node_rank,
        nodes=config.num_nodes,
        hosts=assignment.hosts,
    )
    variables |= setup.launch.allocation.rank_variables(
        place, options.startup.slurm_variables == "ranks"
    )
    return {name: str(value) for name, value in variables.items()}
