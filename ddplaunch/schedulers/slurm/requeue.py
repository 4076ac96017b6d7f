"""Put a job back in the queue, unless it was cancelled or Slurm has done so already."""

import re
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from ddplaunch.base.debug import debug, ignoring
from ddplaunch.base.errors import LaunchError
from ddplaunch.schedulers.slurm import commands
from ddplaunch.schedulers.slurm.commands import ControllerAway, Record
from ddplaunch.schedulers.slurm.exclusion import Exclusion

_AWAY_S, _RETRY_S = 600, 2


def requeue(
    job_id: str,
    requeues: int,
    max_requeues: int,
    env: Mapping[str, str],
    say: Callable[[str], None],
    leave_out: Sequence[str],
) -> int:
    """Requeue the job. Return the exit status, which is 0 only if the job will run again."""
    give_up_at, exclusion = None, Exclusion(job_id, leave_out, env, say)
    while True:
        try:
            # Check again each time, since the job may have been cancelled or requeued.
            return _try_once(job_id, requeues, max_requeues, env, say, exclusion)
        except ControllerAway as error:
            debug(f"cannot requeue the job yet: {error}")
            if give_up_at is None:
                give_up_at = time.monotonic() + _AWAY_S
                say(f"Slurm's controller is away; trying to requeue for up to {_AWAY_S} s")
            if time.monotonic() > give_up_at:
                say(
                    f"not requeued: Slurm's controller was away for {_AWAY_S} s. "
                    f"When it is back, run `scontrol requeue {job_id}`, or submit the job again."
                )
                return 1
            time.sleep(_RETRY_S)
        except LaunchError as error:
            say(f"not requeued: job {job_id}: {str(error).rstrip('.')}.")
            return 1


def _try_once(
    job_id: str,
    requeues: int,
    max_requeues: int,
    env: Mapping[str, str],
    say: Callable[[str], None],
    exclusion: Exclusion,
) -> int:
    # Without an answer, a cancelled job could be brought back.
    if not (records := commands.show_job(job_id, env)):
        raise LaunchError("scontrol does not show it. Submit it again.")
    job = records[0]
    if int(job["Restarts"]) > requeues:
        say(f"Slurm has requeued job {job_id} already")
        # The requeue may have been our own call, which its TERM then killed.
        exclusion.after_requeue()
        return 0
    if _was_cancelled(job, env):
        say(f"not requeued: job {job_id} was cancelled")
        return 128 + signal.SIGTERM
    if requeues >= max_requeues:
        say(f"not requeued: job {job_id} has had {max_requeues} requeues. Raise --max-requeues.")
        return 1
    if job.get("BatchFlag") == "0":
        raise LaunchError("only batch jobs can be. Run the same command again to resume.")
    if job.get("Requeue") == "0":
        raise LaunchError("it may not be. Submit it again, with sbatch --requeue.")
    exclusion.before_requeue(job)
    say(f"requeueing job {job_id} ({requeues + 1} of at most {max_requeues}){exclusion.words}")
    commands.call(["scontrol", "requeue", job_id], env)
    exclusion.after_requeue()
    return 0


def _was_cancelled(job: Record, env: Mapping[str, str]) -> bool:
    """Tell whether the job was cancelled. Slurm shows COMPLETING, whatever ends a job."""
    if job["JobState"] != "COMPLETING" or job["Reason"] == "TimeLimit":
        return job["JobState"] == "CANCELLED"
    if not (job.get("PreemptTime", "").isdecimal() and job["EndTime"].isdecimal()):
        return True
    # Pre-emption ends a job when its grace time is over. Whoever ended it sooner cancelled it.
    # A QOS may give a grace time that we cannot see, and then it stays cancelled.
    lasted_s = int(job["EndTime"]) - int(job["PreemptTime"])
    found = re.search(r"\bGraceTime=(\d+)", commands.show("partition", job["Partition"], env))
    grace_s = int(found[1]) if found else 0
    return lasted_s < grace_s if grace_s else lasted_s > 1


def preemption(
    job: Mapping[str, str], env: Mapping[str, str]
) -> Literal["requeue", "cancel"] | None:
    """Return what Slurm will do with the job after its grace time, or None if it is in none."""
    if job.get("JobState") not in commands.RUNNING or not job.get("PreemptTime", "").isdecimal():
        return None
    with ignoring(LaunchError):
        partition = commands.show("partition", job["Partition"], env)
        if re.search(r"PreemptMode=\S*REQUEUE", partition) and job.get("Requeue") == "1":
            return "requeue"
    return "cancel"
