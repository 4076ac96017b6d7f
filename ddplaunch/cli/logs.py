"""`ddplaunch logs JOB [-f]` prints or follows a job's log."""

import os
import time
from collections.abc import Mapping, Sequence

from ddplaunch.base.errors import LaunchError, say
from ddplaunch.cli.parser import command_parser
from ddplaunch.jobs.history.job_index import JobIndex, Task, shared_placeholders
from ddplaunch.jobs.jobfile.follow import READ_INTERVAL_S, Tail, follow
from ddplaunch.jobs.jobfile.log_paths import Log
from ddplaunch.jobs.jobfile.submit import Submission


def main(arguments: Sequence[str], env: Mapping[str, str]) -> int:
    parser = command_parser("logs", "Print a job's log. An array's lines are tagged [TASK].")
    following = "go on until the job ends, and exit with its status"
    parser.add_argument("-f", "--follow", action="store_true", help=following)
    parsed = parser.parse_args(arguments)
    index = JobIndex(env)
    job, tasks = index.find(parsed.job)
    if not job.logs:
        raise LaunchError(
            f"{job.job_id} wrote to a terminal or a pipe, so it has no log. "
            "To keep one, send the output to a file, or add --log-dir."
        )
    if not (parsed.follow and any(task.active for task in tasks)):
        _print(tasks, tagged=len(tasks) > 1)
    elif not job.cluster:
        tails = [Tail(path, None) for path in tasks[0].logs]
        while tasks[0].active:
            time.sleep(READ_INTERVAL_S)
            tasks = index.tasks([job])
            for tail in tails:
                tail.copy()
    else:
        forgotten = [task for task in tasks if not task.in_queue]
        _print(forgotten, tagged=True, required=False)
        logs = [Log(folder, pattern) for folder, pattern in job.logs]
        sent = Submission(job.job_id, logs=logs, placeholders=shared_placeholders(job))
        chosen = {task.task for task in tasks} if "_" in parsed.job else None
        return follow(sent, index.env_for(job.cluster), chosen) or _status(forgotten)
    return _status(tasks) if parsed.follow else 0


def _status(tasks: Sequence[Task]) -> int:
    return next((task.status or 1 for task in tasks if task.state != "completed"), 0)


def _print(tasks: Sequence[Task], tagged: bool, required: bool = True) -> None:
    logs = {path: task for task in tasks for path in task.logs}
    readable = [path for path in logs if os.path.isfile(path) and os.access(path, os.R_OK)]
    for path in readable:
        is_shared = sum(path in task.logs for task in tasks[:2]) > 1
        tail = Tail(path, logs[path].task if tagged and not is_shared else None)
        tail.ended = True
        tail.copy()
    missing = [(task, path) for path, task in logs.items() if path not in readable]
    if required and not readable:
        task, path = missing[0]
        if task.active:
            raise LaunchError(f"job {task.name} is {task.state}, with no log yet. Add -f to wait.")
        raise LaunchError(
            f"job {task.name} ({task.state}) has no log that can be read at {path}. "
            "It may never have started; else look for where the log was moved."
        )
    if missing:
        task, path = missing[0]
        others = f", nor for {len(missing) - 1} more" if len(missing) > 1 else ""
        say(f"no log for job {task.name} ({task.state}) at {path}{others}")
