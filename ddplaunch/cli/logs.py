"""`ddplaunch logs JOB [-f]` prints or follows a job's log."""

import os
from collections.abc import Mapping, Sequence

from ddplaunch.base.errors import LaunchError, say
from ddplaunch.cli.parser import command_parser
from ddplaunch.jobs.history.follow import Tail, follow
from ddplaunch.jobs.history.job_index import JobIndex
from ddplaunch.jobs.history.tasks import Task, exit_status


def main(arguments: Sequence[str], env: Mapping[str, str]) -> int:
    parser = command_parser("logs", "Print a job's log. An array's lines are tagged [TASK].")
    following = "go on until the job ends, and exit with its status"
    parser.add_argument("-f", "--follow", action="store_true", help=following)
    parsed = parser.parse_args(arguments)
    index = JobIndex(env)
    job, tasks = index.find(parsed.job)
    if not job.logs and not tasks[0].job.packed:
        raise LaunchError(
            f"{job.job_id} wrote to a terminal or a pipe, so it has no log. "
            "To keep one, send the output to a file, or add --log-dir."
        )
    if parsed.follow and any(task.active for task in tasks):
        return follow(job, index, {task.task for task in tasks} if "_" in parsed.job else ())
    _print(tasks, tagged=len(tasks) > 1)
    return exit_status(tasks) if parsed.follow else 0


def _print(tasks: Sequence[Task], tagged: bool) -> None:
    logs = {path: task for task in tasks for path in task.logs or [""]}
    readable = [path for path in logs if os.path.isfile(path) and os.access(path, os.R_OK)]
    for path in readable:
        is_shared = sum(path in task.logs for task in tasks[-2:]) > 1
        Tail(path, logs[path].task if tagged and not is_shared else None).copy(is_last=True)
    missing = [(logs[path], path) for path in sorted(logs.keys() - readable)]
    if not readable:
        task, path = missing[0]
        if task.active:
            raise LaunchError(f"job {task.name} is {task.state}, with no log yet. Add -f to wait.")
        raise LaunchError(
            f"job {task.name} ({task.state}) has no log that can be read at {path}. "
            "It may never have started; else look for where the log was moved."
        )
    if missing := [each for each in missing if each[1]]:
        task, path = missing[0]
        others = f", nor for {len(missing) - 1} more" if len(missing) > 1 else ""
        say(f"no log for job {task.name} ({task.state}) at {path}{others}")
