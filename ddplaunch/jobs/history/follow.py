"""Follow a job, with its state on standard error and its log on standard output."""

import os
import sys
import time
from collections.abc import Collection, Sequence

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import say
from ddplaunch.base.ranges import compress_numbers
from ddplaunch.jobs.history.job_index import JobIndex
from ddplaunch.jobs.history.records import JobRecord
from ddplaunch.jobs.history.tasks import Task, exit_status

_READ_INTERVAL_S = 0.25
# The controller is shared, so a job that stays as it is gets asked about less and less often.
_LONGEST_ASK_INTERVAL_S = 10
_NEW_FILE_S = 60  # NFS may go on denying a file for this long
_UNKNOWN_S = 10  # for accounting to catch up, or a federation to hand a job on
_PART_BYTES = 1 << 20


def follow(job: JobRecord, index: JobIndex, chosen: Collection[str] = ()) -> int:
    """Stream a job's logs until it ends, and return the status of its first task that failed."""
    described: dict[str, str] = {}
    tails: dict[str, Tail] = {}
    changed_at = time.monotonic()
    while True:
        asked_at = time.monotonic()
        tasks = [task for task in index.tasks([job]) if not chosen or task.task in chosen]
        if job.cluster and (silence := index.silent.get(job.cluster)):
            say(f"still waiting for Slurm: {silence}")
            tasks = []
        changes: dict[str, list[str]] = {}
        for task in tasks:
            if task.state != "pending":
                _copy_logs(task, tails, is_tagged=len(chosen) != 1)
            if described.get(task.task) != (text := _describe(task)):
                changes.setdefault(text, []).append(task.task)
                described[task.task], changed_at = text, time.monotonic()
        for change, numbers in changes.items():
            which = f"_{compress_numbers(map(int, numbers))}" if all(numbers) else ""
            say(f"job {job.job_id}{which}: {change}")
        is_over = tasks and not any(task.active for task in tasks)
        if any(task.state == "unknown" for task in tasks):
            is_over = is_over and time.monotonic() > changed_at + _UNKNOWN_S
        if is_over and (time.monotonic() > changed_at + _NEW_FILE_S or _have_logs(tasks, tails)):
            return exit_status(tasks)
        now = time.monotonic()
        interval_s = min((now - changed_at) / 5, _LONGEST_ASK_INTERVAL_S) + 2 * (now - asked_at)
        for _ in range(2 + int(interval_s / _READ_INTERVAL_S)):
            time.sleep(_READ_INTERVAL_S)
            for tail in tails.values():
                tail.copy()
        index.refresh()


def _copy_logs(task: Task, tails: dict[str, "Tail"], is_tagged: bool) -> None:
    for path in task.logs:
        tail = tails.setdefault(path, Tail(path, task.task if is_tagged else None))
        if task.active:
            tail.ended = False
        tail.copy(is_last=not task.active)
        tail.ended &= task.status is not None  # One that Slurm has lost sight of may still write.


def _have_logs(tasks: Sequence[Task], tails: dict[str, "Tail"]) -> bool:
    """Tell whether each task that has only just run has shown its log."""
    recent = (t for t in tasks if any(time.time() - e.ended_at < _NEW_FILE_S for e in t.launches))
    return all(tails[path].was_found or "%" in path for task in recent for path in task.logs[-1:])


def _describe(task: Task) -> str:
    text = task.state
    if task.state == "pending" and task.note:
        text += f" ({task.note})"
    elif task.state == "running" and task.slurm:
        text += f" on {task.slurm.nodes}"
    elif task.status:
        text += f" with status {task.status}"
    return f"{text}, after requeue {task.requeues}" if task.requeues else text


class Tail:
    """This copies what is new in a log. It keeps a task's lines whole up to 1 MB, and tags them."""

    def __init__(self, path: str, task: str | None) -> None:
        self._path, self._offset, self._unfinished = path, 0, b""
        self._tag = f"[{task}] ".encode() if task else b""
        self.ended = self.was_found = False

    def copy(self, is_last: bool = False) -> None:
        while not self.ended and (chunk := self._read()):
            if self._tag:
                *lines, self._unfinished = (self._unfinished + chunk).split(b"\n")
                if len(self._unfinished) > _PART_BYTES:
                    lines, self._unfinished = [*lines, self._unfinished], b""
                chunk = b"".join(self._tag + line + b"\n" for line in lines)
            sys.stdout.buffer.write(chunk)
        self.ended |= is_last and self.was_found
        if is_last and self._unfinished:
            sys.stdout.buffer.write(self._tag + self._unfinished + b"\n")
            self._unfinished = b""
        sys.stdout.buffer.flush()

    def _read(self) -> bytes:
        # NFS remembers that a file was missing, until its folder is listed.
        if not self.was_found and not os.path.exists(self._path):
            with ignoring(OSError), os.scandir(os.path.dirname(self._path)) as listing:
                next(listing, None)
        # It shows another host's writes only to a reader that opens the file afresh.
        with ignoring(OSError), open(self._path, "rb") as file:
            self.was_found = True
            if file.seek(0, os.SEEK_END) < self._offset:  # A requeue has truncated it.
                self._offset = 0
            file.seek(self._offset)
            chunk = file.read(_PART_BYTES)
            self._offset += len(chunk)
            return chunk
        return b""
