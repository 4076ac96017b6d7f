"""`ddplaunch status [JOB]` shows recent runs, or one job, as a table or as JSON."""

import itertools
import json
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ddplaunch.base.errors import say
from ddplaunch.base.ranges import compress_numbers
from ddplaunch.cli.parser import command_parser
from ddplaunch.cli.table import print_lines, printable, table
from ddplaunch.jobs.history.job_index import RECENT_JOBS, JobIndex, first_submission
from ddplaunch.jobs.history.records import JobRecord
from ddplaunch.jobs.history.tasks import Task
from ddplaunch.report.usage import clock

FORMAT_VERSION = 1
_HEADINGS = ("JOB", "NAME", "SUBMITTED", "VALUES", "STATE", "ELAPSED", "RESTARTS", "REQUEUES", "")
_MOST_TASKS = 16  # A larger sweep is folded.


def main(arguments: Sequence[str], env: Mapping[str, str]) -> int:
    parser = command_parser("status", "Show your recent runs, and why those that failed did.", "?")
    everything = f"not only the last {RECENT_JOBS} jobs, and every task of a large sweep"
    parser.add_argument("--all", action="store_true", help=everything)
    parser.add_argument("--failed", action="store_true", help="only the tasks that have failed")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parsed = parser.parse_args(arguments)
    index, details = JobIndex(env), []
    if parsed.job is None:
        tasks = index.tasks(index.recent(parsed.all))
    else:
        job, tasks = index.find(parsed.job)
        if parsed.job == job.name and job.resubmits:
            tasks = index.tasks([job := first_submission(job)])
    if parsed.job or not parsed.json:  # The JSON of all runs lists each try.
        tasks = _as_latest_tries(tasks, index)
    if parsed.job:
        details = ["", *_details(job, tasks)]
    if (
        parsed.failed
        and not (tasks := [task for task in tasks if task.has_failed])
        and not parsed.json
    ):
        say("no task has failed.")
        return 0
    for cluster in sorted({task.job.cluster for task in tasks} & index.silent.keys() - {""}):
        cause = str(index.silent[cluster]).splitlines()[-1]
        say(f"warning: the jobs on {cluster} are shown from their records alone: {cause}")
    if index.accounting_error:
        say(f"warning: sacct gives no answer: {str(index.accounting_error).splitlines()[-1]}")
    if parsed.json:
        print(json.dumps({"version": FORMAT_VERSION, "runs": list(map(_fields, tasks))}))
    elif tasks:
        folds = not (parsed.all or parsed.failed or "_[" in (parsed.job or ""))
        print_lines([*table(_HEADINGS, _folded(tasks) if folds else map(_cells, tasks)), *details])
    else:
        say("no runs are recorded yet. Start one with `ddplaunch sbatch --submit train.py`.")
    return 0


def _as_latest_tries(tasks: Sequence[Task], index: JobIndex) -> list[Task]:
    """Show each task under its first name, as its latest try stands."""
    later = {(task.job.cluster, task.resubmitted_as) for task in tasks}
    pairs = zip(tasks, index.latest_tries(tasks), strict=True)
    return [
        latest._replace(job=first.job, values=first.values, resubmitted_as=latest.name)
        if latest is not first
        else first
        for first, latest in pairs
        if (first.job.cluster, first.name) not in later
    ]


def _folded(tasks: Sequence[Task]) -> Iterator[Sequence[str]]:
    """Yield a row for each task, but for a large sweep its counts and its first failures."""
    for _, group in itertools.groupby(tasks, lambda task: (task.job.cluster, task.job.job_id)):
        if len(sweep := list(group)) <= _MOST_TASKS:
            yield from map(_cells, sweep)
            continue
        counts = Counter(task.state for task in sweep).most_common()
        failed = [task for task in sweep if task.has_failed]
        numbers = compress_numbers(int(task.task) for task in sweep if task.task)
        name = f"{sweep[0].job.job_id}_[{numbers}]"
        summary = ", ".join(f"{count} {state}" for state, count in counts)
        more = "; --failed lists those that failed" if len(failed) > _MOST_TASKS else ""
        yield name, *_cells(sweep[0])[1:3], "", f"{len(sweep)} tasks", "", "", "", summary + more
        yield from map(_cells, failed[:_MOST_TASKS])


def _cells(task: Task) -> Sequence[str]:
    again = f"[resubmitted as {task.resubmitted_as}]" if task.resubmitted_as else ""
    return (
        task.name,
        task.job.name,
        time.strftime("%b %d %H:%M", time.localtime(task.job.submitted_at)),
        " ".join(f"{key}={value}" for key, value in task.values.items()),
        task.state,
        clock(task.elapsed_s),
        str(task.restarts),
        str(task.requeues),
        f"{again} {task.note}".strip(),
    )


def _details(job: JobRecord, tasks: Sequence[Task]) -> Iterator[str]:
    logs = tasks[0].logs if len(tasks) == 1 else []
    edits = ", with uncommitted changes" if job.commit and job.uncommitted else ""
    facts = [("Folder", job.folder)] + [("Log", path) for path in logs]
    facts += [
        ("Job file", job.job_file),
        ("Commit", job.commit + edits),
        ("Snapshot", job.snapshot),
        ("Resubmits", job.resubmits),
    ]
    return (f"{name}: {printable(text)}" for name, text in facts if text)


def _fields(task: Task) -> dict[str, object]:
    job = task.job
    return {
        "id": task.name,
        "job_id": job.job_id,
        "task": int(task.task) if task.task else None,
        "cluster": job.cluster or None,
        "name": job.name,
        "submitted_at": job.submitted_at,
        "values": task.values,
        "state": task.state,
        "status": task.status,
        "elapsed_s": task.elapsed_s,
        "restarts": task.restarts,
        "requeues": task.requeues,
        "reason": task.note or None,
        "logs": task.logs,
        "folder": job.folder,
        "job_file": job.job_file or None,
        "commit": job.commit or None,
        "uncommitted": job.uncommitted,
        "snapshot": job.snapshot or None,
        "resubmits": job.resubmits or None,
        "resubmitted_as": task.resubmitted_as or None,
    }
