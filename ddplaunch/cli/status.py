"""`ddplaunch status [JOB]` shows recent runs, or one job, as a table or as JSON."""

import json
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence

from ddplaunch.base.errors import say
from ddplaunch.cli.parser import command_parser
from ddplaunch.jobs.history.job_index import RECENT_JOBS, JobIndex, Task
from ddplaunch.jobs.history.records import JobRecord

FORMAT_VERSION = 1
_HEADINGS = ("JOB", "NAME", "SUBMITTED", "VALUES", "STATE", "ELAPSED", "RESTARTS", "REQUEUES", "")
_WIDEST = 60  # One long name or value should not push all other rows aside.
_UNPRINTABLE = re.compile("\x1b\\[[0-9;]*[A-Za-z]|[\0-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def main(arguments: Sequence[str], env: Mapping[str, str]) -> int:
    parser = command_parser("status", "Show your recent runs, and why those that failed did.", "?")
    parser.add_argument("--all", action="store_true", help=f"not only the last {RECENT_JOBS} jobs")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parsed = parser.parse_args(arguments)
    index = JobIndex(env)
    if parsed.job is None:
        tasks, details = index.tasks(index.recent(parsed.all)), []
    else:
        job, tasks = index.find(parsed.job)
        details = ["", *_details(job, tasks)]
    for cluster in sorted({task.job.cluster for task in tasks} & index.silent.keys() - {""}):
        cause = str(index.silent[cluster]).splitlines()[-1]
        say(f"warning: the jobs on {cluster} are shown from their records alone: {cause}")
    if parsed.json:
        print(json.dumps({"version": FORMAT_VERSION, "runs": list(map(_fields, tasks))}))
    elif tasks:
        text = "\n".join([_table(tasks), *details, ""])
        sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "replace"))
    else:
        say("no runs are recorded yet. Start one with `ddplaunch sbatch --submit train.py`.")
    return 0


def _table(tasks: Sequence[Task]) -> str:
    """Lay out one row for each task, and leave out the columns that are empty."""
    rows = [[_UNPRINTABLE.sub(" ", cell) for cell in _cells(task)] for task in tasks]
    columns = [column for column in zip(_HEADINGS, *rows, strict=True) if any(column[1:])]
    widths = [min(max(map(len, column)), _WIDEST) for column in columns]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True))
    return "\n".join(lines)


def _cells(task: Task) -> Sequence[str]:
    minutes, seconds = divmod(task.elapsed_s, 60)
    again = f"[resubmitted as {task.resubmitted_as}]" if task.resubmitted_as else ""
    return (
        task.name,
        task.job.name,
        time.strftime("%b %d %H:%M", time.localtime(task.job.submitted_at)),
        " ".join(f"{key}={value}" for key, value in task.values.items()),
        task.state,
        f"{minutes // 60}:{minutes % 60:02}:{seconds:02}",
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
    return (f"{name}: {_UNPRINTABLE.sub(' ', text)}" for name, text in facts if text)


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
