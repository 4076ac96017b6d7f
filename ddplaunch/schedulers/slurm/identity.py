"""Read which job a process is in from Slurm's variables, and set those that steer its commands."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ddplaunch.base.debug import ignoring

_ODD_VARIABLES = {"array": "ARRAY_INX", "mem": "MEM_PER_NODE", "time": "TIMELIMIT"}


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


def env_for_cluster(cluster: str, env: Mapping[str, str]) -> Mapping[str, str]:
    """Point Slurm's commands at `cluster`. An empty name leaves them as they are."""
    return {**env, "SLURM_CLUSTERS": cluster} if cluster else env


def env_for_sbatch(options: Iterable[str], env: Mapping[str, str]) -> dict[str, str]:
    """Leave out the variables that would set one of sbatch's `options`, or describe an array."""
    stale = {f"SBATCH_{_ODD_VARIABLES.get(n) or n.upper().replace('-', '_')}" for n in options}
    # A job that is no array would keep those of the task that submits it.
    stale |= {name for name in env if name.startswith("SLURM_ARRAY_")}
    return {name: value for name, value in env.items() if name not in stale}
