"""Decide all that one rank is told: its configuration, and the variables that say the same."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ddplaunch.options import Options
from ddplaunch.plan.assign import Layout
from ddplaunch.plan.devices import LocalRanks, RankDevice
from ddplaunch.plan.shape import Launch
from ddplaunch.ranges import compress_counts
from ddplaunch.schedulers.slurm.inherited import ORIGIN_VARIABLE, origin

CONFIG_VARIABLE = "DDPLAUNCH_INTERNAL_RANK"


class Assignment(NamedTuple):
    """The roll call's answer to one member."""

    layout: Layout
    address: str
    port: int
    interface: str | None
    variables: Mapping[str, str]
    run_id: str
    networks: Sequence[Sequence[Any]] = ()  # the lead's interface, its address, the problem or None
    lead: str = ""  # its ranks and host, for when it is lost
    reports_lost_lead: bool = False  # whether this member then speaks for it

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Assignment":
        return cls(Layout(*fields[0]), *fields[1:])

    def summary(self, on_gpus: bool) -> str:
        layout = self.layout
        ranks = f"{layout.world_size} rank{'s' * (layout.world_size > 1)}"
        nodes = f"{layout.num_nodes} node{'s' * (layout.num_nodes > 1)}"
        why = f" ({layout.no_nccl})" if layout.no_nccl and on_gpus else ""
        address = f"[{self.address}]" if ":" in self.address else self.address
        failed = "".join(
            f"; {name} failed its test ({problem})"
            for name, _, problem in self.networks
            if problem and problem.startswith("from ")
        )
        return (
            f"{ranks} on {nodes}, backend {layout.backend}{why}, interface {self.interface}, "
            f"store {address}:{self.port}{failed}"
        )


class RankConfig(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node_rank: int
    num_nodes: int
    gpu: int | None
    gpu_id: str | None  # equal for two ranks of a node exactly when they share a GPU
    backend: str
    no_nccl: str | None  # why NCCL cannot span the world
    master_addr: str
    master_port: int
    interface: str | None
    networks: Sequence[Sequence[Any]]
    run_id: str
    restart_count: int
    timeout_s: float | None
    shutdown_timeout_s: float
    max_requeues: int
    debug: bool


def assignment_as_given(
    launch: Launch, local: LocalRanks, options: Options, ifname: str | None
) -> Assignment:
    """Under torchrun there is no roll call: each rank knows only what its variables say."""
    given = launch.given
    assert given is not None
    local_rank = given.local_rank or 0
    on_node = given.local_world_size or local_rank + 1
    nodes = given.num_nodes or max(1, given.world_size // on_node)
    node_rank = given.rank // on_node if given.node_rank is None else given.node_rank
    node_ranks = range(given.rank - local_rank, given.rank - local_rank + on_node)
    devices = options.devices or (local.devices[0].gpu,)
    no_nccl = None
    if local.devices[0].gpu is None or None in devices:
        no_nccl = "ranks are on the CPU"
    elif len(set(devices)) < len(devices):
        no_nccl = "ranks share a GPU"
    backend = options.backend or ("gloo" if no_nccl else "nccl")
    world = (nodes, given.world_size, compress_counts([on_node] * nodes), backend, no_nccl)
    layout = Layout([given.rank], node_ranks, node_rank, *world)
    return Assignment(
        layout, launch.lead_host or "", launch.ports[0], ifname, {}, given.run_id or ""
    )


def plan_configs(
    assignment: Assignment, local: LocalRanks, options: Options, attempt: int
) -> list[RankConfig]:
    layout = assignment.layout
    return [
        RankConfig(
            rank=rank,
            world_size=layout.world_size,
            local_rank=layout.node_ranks.index(rank),
            local_world_size=len(layout.node_ranks),
            node_rank=layout.node_rank,
            num_nodes=layout.num_nodes,
            gpu=device.gpu,
            gpu_id=device.gpu_id,
            backend=layout.backend,
            no_nccl=layout.no_nccl,
            master_addr=assignment.address,
            master_port=assignment.port,
            interface=assignment.interface,
            networks=assignment.networks,
            run_id=assignment.run_id,
            restart_count=attempt,
            timeout_s=options.timeout,
            shutdown_timeout_s=options.shutdown_timeout,
            max_requeues=options.max_requeues,
            debug=options.debug,
        )
        for rank, device in zip(layout.ranks, local.devices, strict=True)
    ]


def rank_variables(
    config: RankConfig,
    device: RankDevice,
    assignment: Assignment,
    options: Options,
    env: Mapping[str, str],
) -> dict[str, str]:
    """torchrun's whole set, and Slurm's task variables rewritten to agree with it."""
    # Scripts use these two as a device index.
    local_rank = 0 if device.alone else config.local_rank
    variables: dict[str, object] = {
        "RANK": config.rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": config.node_rank,
        "ROLE_RANK": config.rank,
        "ROLE_NAME": options.role,
        "WORLD_SIZE": config.world_size,
        "LOCAL_WORLD_SIZE": config.local_world_size,
        "GROUP_WORLD_SIZE": config.num_nodes,
        "ROLE_WORLD_SIZE": config.world_size,
        "MASTER_ADDR": config.master_addr,
        "MASTER_PORT": config.master_port,
        "TORCHELASTIC_RUN_ID": config.run_id,
        "TORCHELASTIC_RESTART_COUNT": config.restart_count,
        "TORCHELASTIC_MAX_RESTARTS": options.max_restarts,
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
    if "SLURM_JOB_ID" in env:
        variables |= {
            ORIGIN_VARIABLE: origin(env),
            "SLURM_PROCID": config.rank,
            "SLURM_LOCALID": local_rank,
            "SLURM_GTIDS": ",".join(map(str, assignment.layout.node_ranks)),
            "SLURM_NTASKS": config.world_size,
            "SLURM_NPROCS": config.world_size,
            "SLURM_NTASKS_PER_NODE": config.local_world_size,
            "SLURM_STEP_NUM_TASKS": config.world_size,
            "SLURM_STEP_TASKS_PER_NODE": assignment.layout.ranks_per_node,
        }
    return {name: str(value) for name, value in variables.items()}
