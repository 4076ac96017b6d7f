"""Decide the launch shape: who meets whom, where, and what this process is among them."""

import shlex
import zlib
from collections.abc import Mapping
from typing import Literal, NamedTuple

from ddplaunch.base import parsing
from ddplaunch.base.errors import UsageError
from ddplaunch.base.options import Network, Options, Placement
from ddplaunch.base.ranges import hosts_in_order
from ddplaunch.schedulers.interface import Allocation, Nodes, Shell, Task
from ddplaunch.schedulers.node_count import NodeCount, plan_node_count
from ddplaunch.schedulers.torchrun import GivenRank, is_stray, read_given_rank

OUR_PORTS = range(15000, 29000)  # below the kernel's ephemeral ports and torchrun's defaults
_SEQUENCE_LENGTH = 32
_RDZV_PORT, _MASTER_PORT = 29400, 29500


class Launch(NamedTuple):
    """How this process was started, and how it finds the others. `shape` is one of:

    local  this machine alone
    shell  the outer launcher: in a batch script or an salloc shell, or for --hosts or --run-in
    task   one of the processes that srun or mpirun started
    hosts  one of several processes that meet at an endpoint
    given  a rank whose launcher hosts the store
    """

    shape: Literal["local", "shell", "task", "hosts", "given"]
    reason: str
    allocation: Allocation
    given: GivenRank | None = None
    identity: str = ""  # equal for all members of a launch, and for no other launch
    size: int = 1  # the number of members in the rendezvous
    lead_host: str | None = None
    ports: tuple[int, ...] = ()  # the lead listens on the first that is free
    port_source: str | None = None  # set if the user chose the first
    node_rank: int | None = None
    rank: int | None = None
    local_rank: int | None = None
    local_world_size: int | None = None
    whole_node: bool = True  # False if this process is exactly one rank
    job_tasks: int = 0  # tasks that the job asked for on this node, if they were not started
    world_size: int | None = None  # as the user's variables state it
    in_rank: bool = False  # the script is running already, and has called init()
    node_count: NodeCount | None = None  # None if every member must train
    # This says how the outer launcher starts the agents.
    agents: Literal["by scheduler", "here", "over ssh"] = "by scheduler"

    @property
    def task(self) -> Task | None:
        return self.allocation.task if self.shape == "task" else None

    @property
    def shares_log(self) -> bool:
        """Tell whether all members write to one log, rather than each to its own."""
        return self.shape != "hosts"

    @property
    def writer(self) -> int:
        """Return the number by which the outer launcher tells this agent's output from others."""
        return self.task.rank if self.task else self.node_rank or 0

    @property
    def admits_late(self) -> bool:
        """Tell whether hosts may join a running job. A scheduler starts its tasks only once."""
        return self.shape == "hosts" and self.node_count is not None


def port_sequence(identity: str, allowed: range | None) -> tuple[int, ...]:
    """Return ports that every member works out alike, and that differ between launches."""
    ports = allowed or OUR_PORTS
    first = zlib.crc32(identity.encode(errors="surrogateescape"))
    return tuple(ports[(first + n) % len(ports)] for n in range(min(_SEQUENCE_LENGTH, len(ports))))


def plan_launch(
    options: Options, env: Mapping[str, str], allocation: Allocation, as_rank: bool = False
) -> Launch:
    """Decide the launch's shape. `as_rank` is for init(), whose process starts no other ranks."""
    if options.placement.hosts and not as_rank:
        return _over_ssh(options.placement, allocation)
    launch = _shape(options, env, allocation, as_rank)._replace(in_rank=as_rank)
    if as_rank or launch.shape == "shell":
        return launch
    if (placement := options.placement).run_in:
        return _around_container(launch, placement)
    needs = {"spare_nodes": placement.spare_nodes, "nnodes": placement.min_nodes}
    needs = {"pack": placement.pack, **({} if launch.given else needs)}
    if not launch.whole_node and (field := next(filter(needs.get, needs), None)):
        raise UsageError(
            f"{placement.sources[field]} needs one "
            f"ddplaunch on each node, but this is {launch.reason}, which has several. Let "
            "ddplaunch start them: write `ddplaunch`, with no srun."
        )
    if launch.given:
        return launch
    return launch._replace(node_count=plan_node_count(placement, launch.size))


def _over_ssh(placement: Placement, allocation: Allocation) -> Launch:
    if allocation.job_id or allocation.task:
        raise UsageError(
            f"{placement.sources['hosts']} is for hosts with no scheduler, but one has started "
            "this process and gives it its nodes. Drop it."
        )
    plan_node_count(placement, len(placement.hosts))  # This is called only for its errors.
    return Launch("shell", placement.sources["hosts"], allocation, agents="over ssh")


def _around_container(launch: Launch, placement: Placement) -> Launch:
    if launch.task or launch.given:
        raise UsageError(
            f"{placement.sources['run_in']} needs ddplaunch to start the agents, but another "
            f"launcher has ({launch.reason}). Write `ddplaunch --run-in ...` alone."
        )
    return Launch("shell", placement.sources["run_in"], launch.allocation, agents="here")


def _shape(
    options: Options, env: Mapping[str, str], allocation: Allocation, as_rank: bool
) -> Launch:
    placement, network = options.placement, options.network
    if placement.standalone:
        return Launch("local", placement.sources["standalone"], allocation, whole_node=not as_rank)
    # Kubernetes operators number nodes in RANK and WORLD_SIZE, to be passed to these flags.
    names_nodes = not as_rank and (placement.nnodes or placement.node_rank is not None)
    launched = "TORCHELASTIC_RUN_ID" in env
    in_job, task, given = bool(allocation.job_id), allocation.task, None
    stray = not as_rank and is_stray(env, placement.nproc_per_node is not None)
    if (launched and "RANK" in env) or not (names_nodes or stray):
        given = read_given_rank(env, scheduled=in_job or task is not None)
    if given and (launched or not in_job or (as_rank and _was_started_inside(task, given))):
        return _as_given(given, allocation, network)
    if task and (as_rank or not _meets_at_endpoint(task, placement, network)):
        return _as_task(allocation, task, placement, network, env, as_rank)
    several = not as_rank and (placement.nnodes or 1) > 1
    has_endpoint = network.rdzv_endpoint or network.master_addr
    nodes = allocation.nodes
    if nodes and nodes.size > 1 and placement.nnodes != 1 and not (several and has_endpoint):
        return _among(nodes, allocation, placement, network, as_rank)
    if several and (not in_job or task or placement.node_rank is not None):
        return _as_host(allocation, placement, network)
    if allocation.unjoinable:
        raise UsageError(
            f"{allocation.unjoinable}, so a launcher has started several of this process, but it "
            "does not say how they can meet. Use srun, torchrun, or the mpirun of Open MPI or "
            "MPICH; or start one on each host, with --nnodes N --rdzv-endpoint FIRST_HOST; or let "
            "each run alone with DDPLAUNCH_STANDALONE=1."
        )
    if as_rank:
        return Launch("local", "no launcher started this process", allocation, whole_node=False)
    if shell := allocation.shell():
        return _as_shell(shell, allocation)
    if placement.node_rank:
        raise UsageError(f"{placement.sources['node_rank']} needs the node count. Add --nnodes.")
    return Launch("local", "no Slurm job, and no other node was named", allocation)


def where_starter_is_missing(launch: Launch, placement: Placement) -> Launch:
    """Run the one node in place if the scheduler's command is missing, as in a container."""
    if launch.shape != "shell" or launch.agents != "by scheduler":
        return launch
    if not (in_place := launch.allocation.steps.without_command()):
        return launch
    launch = _as_shell(in_place, launch.allocation)
    return _around_container(launch, placement) if placement.run_in else launch


def _as_shell(shell: Shell, allocation: Allocation) -> Launch:
    if shell.in_place:
        return Launch("local", shell.reason, allocation, job_tasks=shell.tasks)
    return Launch("shell", shell.reason, allocation)


def _was_started_inside(task: Task | None, given: GivenRank) -> bool:
    """Tell whether some launcher stands between the scheduler and this rank.

    Job scripts often just copy its numbers into torchrun's variables, which changes nothing.
    """
    if task is None:
        return True
    same = (given.rank, given.world_size) == (task.rank, task.size)
    return not same and task.one_per_node


def _meets_at_endpoint(task: Task, placement: Placement, network: Network) -> bool:
    """Tell whether torchrun's flags join separate steps, as of mpirun or one srun a node."""
    has_endpoint = bool(network.rdzv_endpoint or network.master_addr)
    return has_endpoint and (placement.nnodes or 0) > 1 >= len(task.hosts)


def _chosen_port(network: Network) -> tuple[int | None, str | None]:
    if network.rdzv_endpoint and network.rdzv_endpoint.port:
        port, source = network.rdzv_endpoint.port, network.sources["rdzv_endpoint"]
    elif network.master_port:
        port, source = network.master_port, network.sources["master_port"]
    else:
        return None, None
    if network.port_range and port not in network.port_range:
        raise UsageError(
            f"port {port} from {source} is outside {network.sources['port_range']}. "
            f"Choose one from {network.port_range[0]} to {network.port_range[-1]}, or none."
        )
    return port, source


def _as_task(
    allocation: Allocation,
    task: Task,
    placement: Placement,
    network: Network,
    env: Mapping[str, str],
    as_rank: bool,
) -> Launch:
    is_fixed = task.hosts and not as_rank and not placement.min_nodes
    if is_fixed and placement.nnodes not in (None, len(task.hosts)):
        raise UsageError(
            f"{placement.sources['nnodes']}={placement.nnodes}, but this step has "
            f"{len(task.hosts)} nodes. Drop it: the scheduler gives the count."
        )
    whole_node = not as_rank and task.one_per_node
    stated_rank = None if whole_node else parsing.variable(env, "RANK", parsing.index)
    if stated_rank not in (None, task.rank):
        raise UsageError(
            f"RANK={stated_rank} contradicts {task.rank_variable}={task.rank}. Unset RANK."
        )
    identity = f"{task.identity}/{network.rdzv_id}"
    port, source = _chosen_port(network)
    renumbered = whole_node and placement.node_rank is not None
    # Beside torchrun's flags, WORLD_SIZE often counts nodes, and torchrun overwrites it.
    overwritten = whole_node and (placement.nnodes or placement.nproc_per_node)
    overwritten = overwritten or (whole_node and env.get("WORLD_SIZE") == str(task.size))
    return Launch(
        "task",
        f"task {task.rank} of {task.name}",
        allocation,
        identity=identity,
        size=task.size,
        lead_host=next(iter(task.hosts), network.rdzv_endpoint and network.rdzv_endpoint.host),
        # Should the user's port be taken, the others are where the lead says so.
        ports=((port,) if port else ()) + port_sequence(identity, network.port_range),
        port_source=source,
        node_rank=placement.node_rank if renumbered else task.node_rank,
        rank=None if renumbered else task.rank,
        local_rank=None if whole_node else task.local_rank,
        local_world_size=None if whole_node else task.local_size,
        whole_node=whole_node,
        job_tasks=task.job_tasks,
        world_size=None if overwritten else parsing.variable(env, "WORLD_SIZE", parsing.count),
    )


def may_be_only_task(launch: Launch, placement: Placement) -> bool:
    """Tell whether this may be the only task of its node that runs ddplaunch.

    Job scripts for torchrun often start it from each node's first task, and idle the others.
    """
    task, names_nodes = launch.task, placement.nnodes and placement.node_rank is not None
    return bool(
        task and names_nodes and task.local_rank == 0 and min(task.hosts.values(), default=0) > 1
    )


def as_only_task(launch: Launch, placement: Placement) -> Launch:
    """Return the launch in which this task runs all of its node's ranks."""
    return launch._replace(
        size=placement.nnodes or 1,
        node_rank=placement.node_rank,
        whole_node=True,
        rank=None,
        local_rank=None,
        local_world_size=None,
        world_size=None,
    )


def _as_host(allocation: Allocation, placement: Placement, network: Network) -> Launch:
    if network.rdzv_backend not in ("static", "c10d"):
        raise UsageError(
            f"with {network.sources['rdzv_backend']}={network.rdzv_backend} the endpoint is "
            "none of the hosts. Use c10d, or run `torchrun ... -m ddplaunch train.py`."
        )
    host = network.rdzv_endpoint.host if network.rdzv_endpoint else network.master_addr
    if host is None:
        raise UsageError(
            f"{placement.sources['nnodes']}={placement.nnodes} needs a place to meet. "
            "Give every host the same --rdzv-endpoint HOST:PORT, naming one of them."
        )
    port, source = _chosen_port(network)
    default = _RDZV_PORT if network.rdzv_endpoint else _MASTER_PORT
    port = port or (network.port_range[0] if network.port_range else default)
    return Launch(
        "hosts",
        f"one of {placement.nnodes} hosts that meet at {host}:{port}",
        allocation,
        identity=f"hosts/{network.rdzv_id}",
        size=placement.nnodes or 1,
        lead_host=host,
        ports=(port,),
        port_source=source or "the endpoint",
        node_rank=placement.node_rank,
    )


def _among(
    nodes: Nodes, allocation: Allocation, placement: Placement, network: Network, as_rank: bool
) -> Launch:
    """Join the other nodes of the job, or refuse, so that this one never trains alone unasked."""
    if nodes.place is None:
        first = next(iter(nodes.hosts), "FIRST_HOST")
        line = f"`ddplaunch --nnodes {nodes.size} --rdzv-endpoint {first} SCRIPT` once on each"
        if not nodes.runs_everywhere:
            hosts = hosts_in_order(nodes.hosts) if nodes.hosts else "A,B"
            line = f"`ddplaunch --hosts {shlex.quote(hosts)} SCRIPT` on the first, or {line}"
        raise UsageError(
            f"this {nodes.scheduler} job has {nodes.size} nodes, and this one would train alone. "
            f"Run {line}; or add --standalone (DDPLAUNCH_STANDALONE=1) to use this node only."
        )
    placement = placement._replace(nnodes=placement.nnodes or nodes.size, node_rank=nodes.place)
    launch = _as_host(
        allocation,
        placement,
        network._replace(
            rdzv_endpoint=network.rdzv_endpoint or parsing.Endpoint(nodes.hosts[0], None),
            rdzv_id=f"{network.rdzv_id}/{nodes.job}",
        ),
    )
    if as_rank:
        return launch._replace(whole_node=False, rank=nodes.place, local_rank=0, local_world_size=1)
    return launch


def _as_given(given: GivenRank, allocation: Allocation, network: Network) -> Launch:
    return Launch(
        "given" if given.has_store else "hosts",
        f"RANK={given.rank} and WORLD_SIZE={given.world_size} are set",
        allocation,
        given,
        identity=f"ranks/{given.run_id or network.rdzv_id}/{given.restart_count}",
        size=given.world_size,
        lead_host=network.master_addr,
        ports=(network.master_port or _MASTER_PORT,),
        port_source="MASTER_PORT",
        node_rank=given.node_rank,
        rank=given.rank,
        local_rank=given.local_rank,
        local_world_size=given.local_world_size,
        whole_node=False,
    )
