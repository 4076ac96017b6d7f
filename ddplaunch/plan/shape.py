"""Decide the launch shape: who meets whom, where, and what this process is among them."""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

from ddplaunch import parsing
from ddplaunch.errors import UsageError
from ddplaunch.options import Options
from ddplaunch.schedulers.slurm.env import Job, Task, read_job
from ddplaunch.schedulers.torchrun import GivenRank, read_given_rank

_OUR_PORTS = range(15000, 29000)  # below the kernel's ephemeral ports and torchrun's defaults
_SEQUENCE_LENGTH = 32
_RDZV_PORT, _MASTER_PORT = 29400, 29500


class Launch(NamedTuple):
    """`shape` is one of:

    local  this machine alone
    shell  a batch script or an salloc shell, which must start a step
    task   a task of a Slurm step
    hosts  one of several processes that meet at an endpoint
    given  a rank whose launcher hosts the store
    """

    shape: str
    reason: str
    job: Job | None = None
    given: GivenRank | None = None
    identity: str = ""  # equal for all members of a launch, and for no other launch
    size: int = 1  # members of the roll call
    lead_host: str | None = None
    ports: tuple[int, ...] = ()  # the lead listens on the first that is free
    port_source: str | None = None  # set if the user chose the first
    node_rank: int | None = None
    rank: int | None = None
    local_rank: int | None = None
    local_world_size: int | None = None
    whole_node: bool = True  # else this process is exactly one rank
    job_tasks: int = 0  # that the job asked for on this node, where Slurm started none of them
    world_size: int | None = None  # as the user's variables state it

    @property
    def task(self) -> Task | None:
        return self.job.task if self.job and self.shape == "task" else None


def port_sequence(identity: str, allowed: range | None) -> tuple[int, ...]:
    """Ports that every member works out alike, and that differ from one launch to the next."""
    ports = allowed or _OUR_PORTS
    first = zlib.crc32(identity.encode(errors="surrogateescape"))
    return tuple(ports[(first + n) % len(ports)] for n in range(min(_SEQUENCE_LENGTH, len(ports))))


def plan_launch(options: Options, env: Mapping[str, str], as_rank: bool = False) -> Launch:
    """`as_rank` is for init(), where this process is a rank and starts no others."""
    # Kubernetes operators number nodes in RANK and WORLD_SIZE, to be passed to these flags.
    names_nodes = not as_rank and (options.nnodes or options.node_rank is not None)
    launched = "TORCHELASTIC_RUN_ID" in env
    given = None
    if not options.standalone and (launched or not names_nodes):
        given = read_given_rank(env, in_slurm="SLURM_JOB_ID" in env)
    job = read_job(env)
    task = job.task if job and not options.standalone else None
    if given and (launched or not job or (as_rank and _was_started_inside(task, given))):
        return _as_given(given, job, options)
    if job and task and (as_rank or not _spans_steps(task, options)):
        return _as_task(job, task, options, env, as_rank)
    if as_rank or options.standalone:
        reason = "no launcher started this process" if as_rank else options.sources["standalone"]
        return Launch("local", reason, job, whole_node=not as_rank)
    if (options.nnodes or 1) > 1 and (not job or task or options.node_rank is not None):
        return _as_host(job, options)
    if not job:
        if options.node_rank:
            raise UsageError(f"{options.sources['node_rank']} needs the node count. Add --nnodes.")
        return Launch("local", "no Slurm job, and no other node was named")
    if job.terminal_nodes > 1:
        raise UsageError(
            f"this `srun --pty` shell holds {job.terminal_nodes} nodes, but only one of them runs "
            "what you type. Get the shell with `salloc`, or add --standalone to use this node."
        )
    if job.terminal_nodes:
        return Launch(
            "local", "an `srun --pty` shell on one node", job, job_tasks=job.terminal_tasks
        )
    return Launch("shell", f"a shell of Slurm job {job.id}", job)


def _was_started_inside(task: Task | None, given: GivenRank) -> bool:
    """Whether some launcher stands between Slurm and this rank.

    Job scripts often just copy Slurm's numbers into torchrun's variables, which changes nothing.
    """
    if task is None:
        return True
    same = (given.rank, given.world_size) == (task.rank, sum(task.tasks_per_node))
    return not same and max(task.tasks_per_node) == 1


def _spans_steps(task: Task, options: Options) -> bool:
    """One srun for each node, with torchrun's flags to join them."""
    has_endpoint = bool(options.rdzv_endpoint or options.master_addr)
    return has_endpoint and (options.nnodes or 0) > len(task.hosts) == 1


def _chosen_port(options: Options) -> tuple[int | None, str | None]:
    if options.rdzv_endpoint and options.rdzv_endpoint.port:
        port, source = options.rdzv_endpoint.port, options.sources["rdzv_endpoint"]
    elif options.master_port:
        port, source = options.master_port, options.sources["master_port"]
    else:
        return None, None
    if options.port_range and port not in options.port_range:
        raise UsageError(
            f"port {port} from {source} is outside {options.sources['port_range']}. "
            f"Choose one from {options.port_range[0]} to {options.port_range[-1]}, or none."
        )
    return port, source


def _as_task(
    job: Job, task: Task, options: Options, env: Mapping[str, str], as_rank: bool
) -> Launch:
    if not as_rank and options.nnodes not in (None, len(task.hosts)):
        raise UsageError(
            f"{options.sources['nnodes']}={options.nnodes}, but this step has "
            f"{len(task.hosts)} nodes. Drop it: Slurm gives the count."
        )
    stated_rank = parsing.variable(env, "RANK", parsing.index)
    whole_node = not as_rank and max(task.tasks_per_node) == 1
    if not whole_node and stated_rank not in (None, task.rank):
        raise UsageError(f"RANK={stated_rank} contradicts SLURM_PROCID={task.rank}. Unset RANK.")
    identity = f"{job.cluster}/{job.id}.{task.step_id}/{job.restart_count}/{options.rdzv_id}"
    port, source = _chosen_port(options)
    renumbered = whole_node and options.node_rank is not None
    # Beside torchrun's flags, WORLD_SIZE often counts nodes, and torchrun overwrites it.
    overwritten = whole_node and (options.nnodes or options.nproc_per_node)
    return Launch(
        "task",
        f"task {task.rank} of Slurm step {job.id}.{task.step_id}",
        job,
        identity=identity,
        size=sum(task.tasks_per_node),
        lead_host=task.hosts[0],
        # Should the user's port be taken, the others are where the lead says so.
        ports=((port,) if port else ()) + port_sequence(identity, options.port_range),
        port_source=source,
        node_rank=options.node_rank if renumbered else task.node_rank,
        rank=None if renumbered else task.rank,
        local_rank=None if whole_node else task.local_rank,
        local_world_size=None if whole_node else task.tasks_per_node[task.node_rank],
        whole_node=whole_node,
        job_tasks=task.job_tasks,
        world_size=None if overwritten else parsing.variable(env, "WORLD_SIZE", parsing.count),
    )


def _as_host(job: Job | None, options: Options) -> Launch:
    host = options.rdzv_endpoint.host if options.rdzv_endpoint else options.master_addr
    if host is None:
        raise UsageError(
            f"{options.sources['nnodes']}={options.nnodes} needs a place to meet. "
            "Give every host the same --rdzv-endpoint HOST:PORT, naming one of them."
        )
    port, source = _chosen_port(options)
    default = _RDZV_PORT if options.rdzv_endpoint else _MASTER_PORT
    port = port or (options.port_range[0] if options.port_range else default)
    return Launch(
        "hosts",
        f"one of {options.nnodes} hosts that meet at {host}:{port}",
        job,
        identity=f"hosts/{options.rdzv_id}",
        size=options.nnodes or 1,
        lead_host=host,
        ports=(port,),
        port_source=source or "the endpoint",
        node_rank=options.node_rank,
    )


def _as_given(given: GivenRank, job: Job | None, options: Options) -> Launch:
    return Launch(
        "given" if given.has_store else "hosts",
        f"RANK={given.rank} and WORLD_SIZE={given.world_size} are set",
        job,
        given,
        identity=f"ranks/{given.run_id or options.rdzv_id}/{given.restart_count}",
        size=given.world_size,
        lead_host=options.master_addr,
        ports=(options.master_port or _MASTER_PORT,),
        port_source="MASTER_PORT",
        node_rank=given.node_rank,
        rank=given.rank,
        local_rank=given.local_rank,
        local_world_size=given.local_world_size,
        whole_node=False,
    )
