"""Format tasks as the table of `ddplaunch status`, and as its JSON."""

import re
import time
from collections.abc import Iterator, Sequence

from ddplaunch.jobs.history.records import JobRecord
from ddplaunch.jobs.history.tasks import Task

FORMAT_VERSION = 1
_HEADINGS = ("JOB", "NAME", "SUBMITTED", "VALUES", "STATE", "ELAPSED", "RESTARTS", "REQUEUES", "")
_WIDEST = 60  # One long name or value should not push all other rows aside.
_UNPRINTABLE = re.compile("\x1b\\[[0-9;]*[A-Za-z]|[\0-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def table(tasks: Sequence[Task]) -> str:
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


def details(job: JobRecord, tasks: Sequence[Task]) -> Iterator[str]:
    """Return the lines that `status JOB` prints below its table."""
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


def as_json(tasks: Sequence[Task]) -> dict[str, object]:
    return {"version": FORMAT_VERSION, "runs": list(map(_fields, tasks))}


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
