"""Deal with a batch script that runs ddplaunch without `exec`.

Its shell dies of a warning that is meant for us, and goes on to the next line when we exit.
"""

import os
import re
import signal
import time
from collections.abc import Mapping

import psutil

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError
from ddplaunch.base.processes import disposition, signal_name
from ddplaunch.schedulers.interface import WarningPlan
from ddplaunch.schedulers.slurm import commands, queue

_USUAL_S, _SLURMS_DEFAULT_S = 120, 60
_EARLY_S = 60  # Slurm's manual allows a signal to come so early. In practice it is half of that.
_LATE_S = 5  # by when a signal of Slurm's should have arrived
_SIGNAL = r"""--sig(?:n|na|nal)?[= ]\s*["']?([RBrb]*:)?(\w+)(?:@(\d+))?"""


def find(env: Mapping[str, str]) -> psutil.Process | None:
    """Return the job's first process, if it is on this host and we can see it."""
    own = env.get("SLURM_TASK_PID", "")
    same = ("SLURM_JOB_ID", "SLURM_CLUSTER_NAME", "SLURM_RESTART_COUNT")
    for pid in psutil.pids() if "SLURM_STEP_ID" in env or not own.isdecimal() else [int(own)]:
        with ignoring(psutil.Error):
            if (process := psutil.Process(pid)).uids().real != os.getuid():
                continue
            theirs = process.environ()
            is_first = theirs.get("SLURM_TASK_PID") == str(pid) and "SLURM_STEP_ID" not in theirs
            if is_first and all(theirs.get(name) == env.get(name) for name in same):
                return process
    return None


def _in_the_way(env: Mapping[str, str]) -> psutil.Process | None:
    """Return the batch shell, unless it has made way for us or for our srun."""
    with ignoring(psutil.Error):
        if (shell := find(env)) and shell.pid != os.getpid() and shell.name() != "srun":
            return shell
    return None


def plan_warning(job_id: str, limit_s: float, env: Mapping[str, str]) -> WarningPlan:
    """Work out when we must warn the ranks ourselves. `limit_s` is the job's whole time."""
    script, line = "", queue.submit_line(env.get("SLURM_JOB_ID", job_id), env)
    with ignoring(LaunchError):
        script = commands.batch_script(job_id, env)
    texts = [
        *re.findall(r"(?m)^#SBATCH[^#\n]*", script),
        f"--signal={env.get('SBATCH_SIGNAL', '')}",
    ]
    asked = re.findall(_SIGNAL, "\n".join([*texts, line or ""]))
    usual_s, shell = min(_USUAL_S, limit_s / 4), _in_the_way(env)
    if not asked:  # With no record of sbatch's command line, the usual signal may be in it.
        is_unsafe = shell and line is None and not _survives(shell, signal.SIGUSR1, script)
        return (
            WarningPlan(0, usual_s / 2, usual_s + _EARLY_S)
            if is_unsafe
            else WarningPlan(0, usual_s)
        )
    flags, name, seconds = asked[-1]
    name, ahead_s = name.upper().removeprefix("SIG"), int(seconds or _SLURMS_DEFAULT_S)
    number = int(name) if name.isdecimal() else getattr(signal, f"SIG{name}", 0)
    if "B" not in flags.upper() or not shell:
        return WarningPlan(0, ahead_s - _LATE_S)
    if _survives(shell, number, script):
        return WarningPlan(number, ahead_s - _LATE_S)
    return WarningPlan(number, ahead_s, ahead_s + _EARLY_S)


def _survives(shell: psutil.Process, number: int, script: str) -> bool:
    # With a trap on EXIT, bash catches every signal, and still dies of it.
    name = signal_name(number).removeprefix("SIG")
    has_trap = re.search(rf"(?i)\btrap\b.*\b((SIG)?{name}|{number})\b", script)
    return disposition(shell.pid, number) in ("ignored", "caught" if has_trap else "")


def end(env: Mapping[str, str], patience_s: float) -> None:
    """After a requeue, keep the script's next lines from running on unfinished training.

    TERM lets its trap on EXIT run. A shell that waits for us to exit first is killed.
    """
    if not (shell := _in_the_way(env)):
        return
    doomed, parents = [shell], psutil.Process().parents()
    doomed += parents[: parents.index(shell)] if shell in parents else []
    for number, wait_s in ((signal.SIGTERM, 1), (signal.SIGKILL, patience_s)):
        give_up_at = time.monotonic() + wait_s  # Slurm's own TERM normally comes first.
        while (doomed := list(filter(_is_alive, doomed))) and time.monotonic() < give_up_at:
            time.sleep(0.05)
        for process in doomed:
            with ignoring(psutil.Error):
                process.send_signal(number)


def _is_alive(process: psutil.Process) -> bool:
    with ignoring(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
