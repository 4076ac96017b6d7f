"""Define `ddplaunch.Job`, a handle on a job or on one of its tasks."""

import math
import pickle
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ddplaunch.base import calls
from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError, RankError
from ddplaunch.jobs.api.watcher import WATCHER
from ddplaunch.jobs.history.job_index import chosen
from ddplaunch.jobs.history.records import JobRecord
from ddplaunch.jobs.history.tasks import Task, name_of
from ddplaunch.schedulers.slurm import queue

_LOOK_S = 0.2


class Job:
    """A job, found by its id (`812`), by a task's id (`812_3`) or by its name."""

    def __init__(self, id: str | int) -> None:
        record, wanted = WATCHER.locate(str(id))
        self._adopt(record, wanted)
        if wanted.difference(record.tasks):
            self._look()  # It raises if there is no such task.

    @classmethod
    def _of(cls, record: JobRecord, task: str = "", warnings: Sequence[str] = ()) -> "Job":
        job = cls.__new__(cls)
        job._adopt(record, {task} - {""}, warnings)
        return job

    def _adopt(self, record: JobRecord, wanted: set[str], warnings: Sequence[str] = ()) -> None:
        self._record, self._wanted = record, wanted
        tasks = ",".join(sorted(wanted, key=int))
        self.id = name_of(record.job_id, f"[{tasks}]" if len(wanted) > 1 else tasks)
        self.warnings = list(warnings)  # what the command would have printed at the submission
        WATCHER.add(record)

    def __repr__(self) -> str:
        return f"ddplaunch.Job({self.id!r})"

    def _look(self) -> tuple[list[Task], bool]:
        """Return the tasks, and whether all of them have ended."""
        every, may_change = WATCHER.tasks(self._record)
        tasks = chosen(every, self._wanted)
        is_known = self._wanted and all(each.status is not None for each in tasks)
        return tasks, bool(is_known) or not may_change

    @property
    def state(self) -> str:
        """Return the state as `status` shows it. A sweep's is that of its first unfinished task."""
        tasks = self._look()[0]
        order = sorted(tasks, key=lambda t: (t.state != "running", not t.active, t.status == 0))
        return order[0].state

    @property
    def tasks(self) -> list["Job"]:
        """Return a sweep's tasks, in the order of their numbers."""
        numbers = self._record.tasks or [task.task for task in self._look()[0] if task.task]
        numbers = [each for each in numbers if not self._wanted or each in self._wanted]
        return [] if len(self._wanted) == 1 else [Job._of(self._record, n) for n in numbers]

    def wait(self, timeout: float | None = None) -> str:
        """Wait for the end, and return the state. Raise TimeoutError after `timeout` seconds."""
        give_up_at = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self._look()[1]:
            if (left_s := give_up_at - time.monotonic()) <= 0:
                raise TimeoutError(f"job {self.id} is still {self.state} after {timeout:g} s")
            time.sleep(min(left_s, _LOOK_S))
        return self.state

    def result(self, timeout: float | None = None) -> Any:
        """Wait, and return a function's value for each rank; for a sweep, that for each task.

        A script gives None. A rank's failure raises RankError, and any other end LaunchError.
        """
        self.wait(timeout)
        tasks = self._look()[0]
        values = list(map(_result_of, tasks))
        return values if tasks[0].task and len(self._wanted) != 1 else values[0]

    def cancel(self) -> None:
        record = self._look()[0][0].job
        if not record.cluster or (record.packed and self._wanted):
            fix = f"Cancel all of job {record.job_id}." if record.cluster else "End its command."
            raise LaunchError(f"{self.id} is no job of Slurm's own, so it cannot cancel it. {fix}")
        if not self._look()[1]:
            queue.cancel(self.id, WATCHER.index.env_for(record.cluster))

    def logs(self) -> str:
        """Return the log so far. A sweep's lines are tagged with their task."""
        tasks = self._look()[0]
        parts = []
        for path, task in {log: each for each in tasks for log in each.logs}.items():
            with ignoring(FileNotFoundError), open(path, errors="replace") as file:
                tag = f"[{task.task}] " if task.task and tasks[1:] else ""
                parts += [tag + line for line in file]
        return "".join(parts)


def _result_of(task: Task) -> list[Any] | None:
    if task.state != "completed":
        failed = next((each for each in reversed(task.launches) if each.status), None)
        if failed and failed.rank >= 0 and failed.report == task.note and not failed.stopped:
            raise RankError.of(
                f"job {task.name}: {task.note}", failed.trace, failed.rank, failed.status
            )
        why = f": {task.note.rstrip('.')}" if task.note else ""
        raise LaunchError(f"job {task.name} {task.state}{why}. See `ddplaunch status {task.name}`.")
    if not task.job.call:
        return None
    try:
        packed = calls.results(Path(task.job.call), task.task if task.job.values else "")
    except OSError as error:
        raise LaunchError(
            f"cannot read the result of job {task.name} in {task.job.call}: {error.strerror}. "
            "Restore that folder, or submit the call again."
        ) from None
    return list(map(pickle.loads, packed))
