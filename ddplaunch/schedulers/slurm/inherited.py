"""Drop the variables that describe some earlier job or step.

sbatch and srun hand on the caller's whole environment. So a job submitted from an `srun --pty`
shell, or by a rank, looks like a task of the step that submitted it.
"""

import os
from collections.abc import Mapping

from ddplaunch.base.debug import ignoring
from ddplaunch.schedulers.torchrun import without_rank_variables

ORIGIN_VARIABLE = "DDPLAUNCH_INTERNAL_ORIGIN"  # the job and step in which we set rank variables
_ENROOT_SETS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def origin(env: Mapping[str, str]) -> str:
    """Return a text that identifies the current job and srun."""
    return f"{env.get('SLURM_JOB_ID')} {env.get('SLURM_SRUN_COMM_PORT')}"


def without_inherited(env: Mapping[str, str]) -> dict[str, str]:
    kept = dict(env)
    if "SLURM_JOB_ID" not in env:
        return kept
    job, srun = origin(env).split(" ", 1)
    their_job, _, their_srun = env.get(ORIGIN_VARIABLE, job).partition(" ")
    if their_job != job:
        kept = without_rank_variables(env)
    elif _were_set_by_enroot(env):
        kept = {name: value for name, value in env.items() if name not in _ENROOT_SETS}
    if (their_job != job and their_srun == srun) or _is_batch_shell_despite_step(env):
        stale = ("SLURM_STEP", "SLURM_PTY_", "SLURM_SRUN_")
        return {name: value for name, value in kept.items() if not name.startswith(stale)}
    if "SLURM_PTY_PORT" in env and _is_no_pty_step(env.get("SLURM_TASK_PID", "")):
        del kept["SLURM_PTY_PORT"]
    return kept


def _were_set_by_enroot(env: Mapping[str, str]) -> bool:
    """Tell whether enroot's PyTorch hook set the rank variables.

    It copies the step's numbers, and takes each task for one rank.
    """
    copies = {
        "RANK": "SLURM_PROCID",
        "LOCAL_RANK": "SLURM_LOCALID",
        "WORLD_SIZE": "SLURM_STEP_NUM_TASKS",
    }
    copied = all(env.get(name, "") == env.get(source) for name, source in copies.items())
    return copied and "PYTORCH_VERSION" in env and "TORCHELASTIC_RUN_ID" not in env


def came_with_task(variable: str, env: Mapping[str, str]) -> bool:
    """Tell whether the batch shell or the task started with this value of the variable."""
    with (
        ignoring(OSError, ValueError),
        open(f"/proc/{int(env.get('SLURM_TASK_PID', ''))}/environ", "rb") as first,
    ):
        return os.fsencode(f"{variable}={env[variable]}") in first.read().split(b"\0")
    return False


def _is_batch_shell_despite_step(env: Mapping[str, str]) -> bool:
    """Tell whether this is a batch shell that has inherited the variables of a step.

    In a real task each pair of variables agrees. In a batch shell the first is the new job's.
    """
    if env.get("ENVIRONMENT") != "BATCH" or env.get("SLURM_PROCID") != "0":
        return False
    pairs = [("SLURM_NNODES", "SLURM_STEP_NUM_NODES")]
    if ORIGIN_VARIABLE not in env:  # Otherwise we have rewritten the step's counts.
        pairs.append(("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"))
    if env.get("SLURM_STEP_NUM_NODES") == "1":
        pairs.append(("SLURMD_NODENAME", "SLURM_STEP_NODELIST"))
    return any(one in env and other in env and env[one] != env[other] for one, other in pairs)


def _is_no_pty_step(task_pid: str) -> bool:
    """Tell whether the task was started without --pty.

    Under --pty the first task has a terminal, and the others' output is thrown away.
    """
    with (
        ignoring(OSError, ValueError),
        open(f"/proc/{int(task_pid)}/stat", "rb") as stat,
    ):
        has_terminal = stat.read().rpartition(b")")[2].split()[4] != b"0"
        return not has_terminal and os.readlink(f"/proc/{task_pid}/fd/2") != os.devnull
    return False
