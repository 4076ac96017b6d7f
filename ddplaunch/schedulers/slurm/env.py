"""Read the job and the task from Slurm's variables, and set those that steer its commands."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from ddplaunch.base import parsing
from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import UsageError
from ddplaunch.base.ranges import expand_counts, expand_hosts
from ddplaunch.schedulers.interface import Task

T = TypeVar("T")

# srun overwrites the job's task counts, so the outer launcher saves them here.
SAVED_TASKS = "DDPLAUNCH_INTERNAL_TASKS"
_FIRST_RESERVED_STEP = 0xFFFFFFF0  # batch and interactive shells; negative from Slurm 26.05
# These variables of sbatch are not named after their options.
_ODD_VARIABLES = {
    "array": "SBATCH_ARRAY_INX", "bb": "SBATCH_BURST_BUFFER", "clusters": "SLURM_CLUSTERS",
    "cpu-freq": "SBATCH_CPU_FREQ_REQ", "hint": "SLURM_HINT", "mem": "SBATCH_MEM_PER_NODE",
    "segment": "SBATCH_SEGMENT_SIZE", "switches": "SBATCH_REQ_SWITCH SBATCH_WAIT4SWITCH",
    "time": "SBATCH_TIMELIMIT",
}  # fmt: skip
_GPU_REQUESTS = {"gres", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"}


class Component(NamedTuple):
    """A job, or one part of a heterogeneous job."""

    job_id: str
    nodes: int
    tasks_per_node: tuple[int, ...]  # zeros where no more than one a node was asked for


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


def read_job_id(env: Mapping[str, str]) -> str:
    """Return the job's id, as <array>_<task> where the plain id would name the whole array.

    Any other job may have inherited these variables from the array task that submitted it.
    """
    job_id = str(_required(env, "SLURM_JOB_ID", parsing.index))
    if env.get("SLURM_ARRAY_JOB_ID") == job_id and "SLURM_ARRAY_TASK_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return job_id


def read_step(env: Mapping[str, str], job_id: str, requeues: int) -> Task | None:
    """Return this process's task, or None if it is in no step that srun started."""
    step_id = parsing.variable(env, "SLURM_STEP_ID", parsing.whole(-16, 2**32))
    if step_id is None or not 0 <= step_id < _FIRST_RESERVED_STEP:
        return None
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
    return Task(
        identity=f"{env.get('SLURM_CLUSTER_NAME', '')}/{job_id}.{step_id}/{requeues}",
        name=f"Slurm step {job_id}.{step_id}",
        rank=rank,
        rank_variable="SLURM_PROCID",
        size=total,
        local_rank=local_rank,
        local_size=counts[node_rank],
        one_per_node=max(counts) == 1,
        leads=(node_rank, local_rank) == (0, 0),  # Rank 0 may be on a later node.
        node_rank=node_rank,
        hosts=dict(zip(hosts, counts, strict=True)),
        job_tasks=saved[node_rank] if node_rank < len(saved) else 0,
    )


def read_components(job_id: str, env: Mapping[str, str]) -> list[Component]:
    """Read the parts of the allocation, as a batch script or an salloc shell sees them."""
    size = parsing.variable(env, "SLURM_HET_SIZE", parsing.whole(1, 128))
    if size is None:
        return [_read_component(job_id, env, "")]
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
    else:  # Under `-m arbitrary` before Slurm 26.05, only the CPUs show where the tasks are.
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


class JobIdentity(NamedTuple):
    """The ids and names of the job that a process is in. Outside a job, `own_id` is empty."""

    own_id: str  # different for each task of an array
    job_id: str  # shared by the tasks of an array
    task: str
    name: str
    cluster: str
    host: str
    submit_folder: str
    requeues: int

    @classmethod
    def of(cls, env: Mapping[str, str]) -> "JobIdentity":
        own_id, requeues = env.get("SLURM_JOB_ID", ""), env.get("SLURM_RESTART_COUNT", "")
        return cls(
            own_id=own_id,
            job_id=env.get("SLURM_ARRAY_JOB_ID") or own_id,
            task=env.get("SLURM_ARRAY_TASK_ID", ""),
            name=env.get("SLURM_JOB_NAME", ""),
            cluster=env.get("SLURM_CLUSTER_NAME") or "slurm",
            host=env.get("SLURMD_NODENAME", ""),
            submit_folder=env.get("SLURM_SUBMIT_DIR", ""),
            requeues=int(requeues) if requeues.isdecimal() else 0,
        )


def tasks_of_own_array(env: Mapping[str, str]) -> list[str]:
    """Return the tasks of this job's array if they form a regular range, and else nothing."""
    with ignoring(KeyError, ValueError):
        first, last, step, count = (
            int(env[f"SLURM_ARRAY_TASK_{name}"]) for name in ("MIN", "MAX", "STEP", "COUNT")
        )
        for tasks in (range(first, last + 1, step), sorted({first, last})):
            if len(tasks) == count:
                return list(map(str, tasks))
    return []


def is_federated(job_id: str) -> bool:
    """Tell whether an id is a federation's, and so names one job on all of its clusters."""
    return job_id.isdecimal() and int(job_id) >= 1 << 26


def env_for_cluster(cluster: str, env: Mapping[str, str]) -> Mapping[str, str]:
    """Point Slurm's commands at `cluster`. An empty name leaves them as they are."""
    return {**env, "SLURM_CLUSTERS": cluster} if cluster else env


def env_for_sbatch(options: Iterable[str], env: Mapping[str, str]) -> dict[str, str]:
    """Leave out the variables that would set one of sbatch's `options`, or describe an array."""
    names = set(options)
    names |= _GPU_REQUESTS if names & _GPU_REQUESTS else set()
    stale = {f"SBATCH_{name.upper().replace('-', '_')}" for name in names}
    stale |= {each for name in names for each in _ODD_VARIABLES.get(name, "").split()}
    # A job that is no array would keep those of the task that submits it.
    stale |= {name for name in env if name.startswith("SLURM_ARRAY_")}
    return {name: value for name, value in env.items() if name not in stale}
