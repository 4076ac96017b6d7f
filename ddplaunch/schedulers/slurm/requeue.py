"""Put a job back in the queue, unless it was cancelled or Slurm has done so already."""

import signal
from collections.abc import Callable, Mapping

from ddplaunch.errors import LaunchError
from ddplaunch.schedulers.slurm import commands
from ddplaunch.schedulers.slurm.env import Job

_ENDED_ON_PURPOSE = ("CANCELLED", "COMPLETING")


def requeue(
    job: Job | None, max_requeues: int, env: Mapping[str, str], say: Callable[[str], None]
) -> int:
    """Returns the exit status, which is 0 only if the job will run again."""
    if job is None:
        say("not requeued: this is no Slurm job. Run the same command again to resume.")
        return 1
    state = next(iter(commands.show("job", job.id, env)), {})
    if int(state.get("Restarts", 0)) > job.restart_count:
        say(f"Slurm has requeued job {job.id} already")
        return 0
    out_of_time = state.get("Reason") == "TimeLimit" or state.get("PreemptTime", "None") != "None"
    if state.get("JobState") in _ENDED_ON_PURPOSE and not out_of_time:
        say(f"not requeued: job {job.id} was cancelled")
        return 128 + signal.SIGTERM
    if job.restart_count >= max_requeues:
        say(f"not requeued: job {job.id} has had {max_requeues} requeues. Raise --max-requeues.")
        return 1
    try:
        if not state:  # without an answer, a cancelled job could be brought back
            raise LaunchError("scontrol does not show it")
        say(f"requeueing job {job.id} ({job.restart_count + 1} of at most {max_requeues})")
        commands.call(["scontrol", "requeue", job.id], env)
    except LaunchError as refusal:
        say(f"not requeued: job {job.id}: {refusal}. Submit it again, with sbatch --requeue.")
        return 1
    return 0
