"""The job's last word: its report, and a requeue if the script asked for one."""

from collections.abc import Mapping

from ddplaunch.console import Console
from ddplaunch.options import Options
from ddplaunch.runs.result import RunResult
from ddplaunch.schedulers.slurm.env import Job


def conclude(
    outcome: RunResult, console: Console, job: Job | None, options: Options, env: Mapping[str, str]
) -> int:
    if console.hand_over(outcome):
        return outcome.status
    if outcome.report:
        console.print(outcome.report)
    if not outcome.requeue:
        return outcome.status
    from ddplaunch.schedulers.slurm.requeue import requeue

    return requeue(job, options.max_requeues, env, console.say)
