"""Read Slurm's variables: the job, and the task if this process is one."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from ddplaunch import parsing
from ddplaunch.errors import UsageError
from ddplaunch.ranges import expand_counts, expand_hosts

T = TypeVar("T")

# srun overwrites the job's task counts, so the shell that starts it saves them here.
SAVED_TASKS = "DDPLAUNCH_INTERNAL_TASKS"
_FIRST_RESERVED_STEP = 0xFFFFFFF0  # batch and interactive shells; negative from Slurm 26.05


class Task(NamedTuple):
    step_id: int
    rank: int
    local_rank: int
    node_rank: int
    hosts: tuple[str, ...]
    tasks_per_node: tuple[int, ...]
    job_tasks: int  # on this node, in a step that we started; 0 if none were asked for
    srun_address: str | None


class Component(NamedTuple):
    """A job, or one part of a heterogeneous job."""

    job_id: str
    nodes: int
    tasks_per_node: tuple[int, ...]  # zeros where no more than one a node was asked for


class Job(NamedTuple):
    cluster: str
    id: str  # <array>_<task> in an array, where the bare id can stand for siblings
    restart_count: int
    task: Task | None
    terminal_nodes: int  # in an `srun --pty` shell, the nodes of its step; else 0
    terminal_tasks: int  # and its tasks, if there are several


def _required(env: Mapping[str, str], name: str, parse: Callable[[str], T]) -> T:
    if name not in env:
        raise UsageError(
            f"SLURM_JOB_ID is set, but not {name}. "
            "Pass on all of Slurm's variables, or unset SLURM_JOB_ID to run outside the job."
        )
    return parsing.checked(name, env[name], parse)


def _contradiction(env: Mapping[str, str], first: str, second: str) -> UsageError:
    return UsageError(
        f"{first}={env[first]} contradicts {second}={env[second]}. "
        "Leave Slurm's variables as srun sets them."
    )


def read_job(env: Mapping[str, str]) -> Job | None:
    if "SLURM_JOB_ID" not in env:
        return None
    job_id = str(_required(env, "SLURM_JOB_ID", parsing.index))
    if "SLURM_ARRAY_JOB_ID" in env and "SLURM_ARRAY_TASK_ID" in env:
        job_id = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    step_id = parsing.variable(env, "SLURM_STEP_ID", parsing.whole(-16, 2**32))
    task, terminal = None, (0, 0)
    if step_id is not None and 0 <= step_id < _FIRST_RESERVED_STEP:
        task = _read_task(env, step_id)
        if "SLURM_PTY_PORT" in env:  # its peers will not run what is typed here
            tasks = sum(task.tasks_per_node)
            terminal, task = (len(task.hosts), tasks if tasks > 1 else 0), None
    restarts = parsing.variable(env, "SLURM_RESTART_COUNT", parsing.index) or 0
    return Job(env.get("SLURM_CLUSTER_NAME", ""), job_id, restarts, task, *terminal)


def _read_task(env: Mapping[str, str], step_id: int) -> Task:
    # Only the STEP variables describe the step; the others may describe a larger job.
    hosts = _required(env, "SLURM_STEP_NODELIST", expand_hosts)
    counts = _required(env, "SLURM_STEP_TASKS_PER_NODE", expand_counts)
    total = _required(env, "SLURM_STEP_NUM_TASKS", parsing.count)
    rank = _required(env, "SLURM_PROCID", parsing.index)
    local_rank = _required(env, "SLURM_LOCALID", parsing.index)
    node_rank = _required(env, "SLURM_NODEID", parsing.index)
    if len(counts) != len(hosts):
        raise _contradiction(env, "SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_NODELIST")
    if sum(counts) != total:
        raise _contradiction(env, "SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_NUM_TASKS")
    if rank >= total:
        raise _contradiction(env, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    if node_rank >= len(hosts):
        raise _contradiction(env, "SLURM_NODEID", "SLURM_STEP_NODELIST")
    if local_rank >= counts[node_rank]:
        raise _contradiction(env, "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE")
    saved = parsing.variable(env, SAVED_TASKS, expand_counts) or ()
    job_tasks = saved[node_rank] if node_rank < len(saved) else 0
    srun_address = env.get("SLURM_LAUNCH_NODE_IPADDR")
    return Task(step_id, rank, local_rank, node_rank, hosts, counts, job_tasks, srun_address)


def read_components(job: Job, env: Mapping[str, str]) -> list[Component]:
    """The allocation, as a batch script or an salloc shell sees it."""
    size = parsing.variable(env, "SLURM_HET_SIZE", parsing.whole(1, 128))
    if size is None:
        return [_read_component(job.id, env, "")]
    suffixes = [f"_HET_GROUP_{group}" for group in range(size)]
    return [_read_component(_required(env, f"SLURM_JOB_ID{s}", str), env, s) for s in suffixes]


def _read_component(job_id: str, env: Mapping[str, str], suffix: str) -> Component:
    nodes = _required(env, f"SLURM_JOB_NUM_NODES{suffix}", parsing.count)
    hosts = parsing.variable(env, f"SLURM_JOB_NODELIST{suffix}", expand_hosts)
    if hosts and len(hosts) != nodes:
        raise _contradiction(env, f"SLURM_JOB_NUM_NODES{suffix}", f"SLURM_JOB_NODELIST{suffix}")
    total = parsing.variable(env, f"SLURM_NTASKS{suffix}", parsing.count)
    counts_name = f"SLURM_TASKS_PER_NODE{suffix}"
    # With no count asked for, TASKS_PER_NODE can hold the number of CPUs.
    if (total or 0) <= nodes and (total or f"SLURM_NTASKS_PER_NODE{suffix}" not in env):
        return Component(job_id, nodes, (0,) * nodes)
    if env.get(counts_name):
        counts = _required(env, counts_name, expand_counts)
    else:  # under `-m arbitrary` before Slurm 26.05, only the CPUs show where the tasks are
        counts_name = f"SLURM_JOB_CPUS_PER_NODE{suffix}"
        cpus = _required(env, counts_name, expand_counts)
        counts = tuple(count * (total or 0) // (sum(cpus) or 1) for count in cpus)
        if sum(counts) != total:
            raise UsageError(
                f"SLURM_TASKS_PER_NODE{suffix} is empty, so the tasks' places are unknown. "
                "Start them with `srun ddplaunch ...`."
            )
    if len(counts) != nodes:
        raise _contradiction(env, counts_name, f"SLURM_JOB_NUM_NODES{suffix}")
    return Component(job_id, nodes, counts if max(counts) > 1 else (0,) * nodes)
