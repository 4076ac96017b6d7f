"""Ask Slurm about all of this process's jobs at once, however many of them are waited for."""

import math
import os
import threading
import time
from collections.abc import Mapping

from ddplaunch.base.errors import UsageError
from ddplaunch.jobs.history.job_index import JobIndex
from ddplaunch.jobs.history.records import JobRecord
from ddplaunch.jobs.history.tasks import Task
from ddplaunch.schedulers import without_inherited

_SHORTEST_S, _LONGEST_S = 1, 10  # between two questions; it grows while nothing changes
_UNKNOWN_S = 10  # for accounting to catch up

_Key = tuple[str, str]


def _key(job: JobRecord) -> _Key:
    return job.job_id, job.cluster


class Watcher:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._index: JobIndex | None = None
        self._open: dict[_Key, JobRecord] = {}  # the jobs that are not known to have ended
        self._tasks: dict[_Key, list[Task]] = {}
        self._changed_at: dict[_Key, float] = {}
        self._due_at, self._asked_at = -math.inf, 0.0

    @property
    def env(self) -> Mapping[str, str]:
        return without_inherited(os.environ)

    @property
    def index(self) -> JobIndex:
        if not self._index:
            self._asked_at, self._index = time.time(), JobIndex(self.env)
        return self._index

    def add(self, job: JobRecord) -> None:
        with self._lock:
            if _key(job) not in self._tasks:
                self._open[_key(job)] = job

    def locate(self, word: str) -> tuple[JobRecord, set[str]]:
        with self._lock:
            try:
                return self.index.locate(word)
            except UsageError:  # It may have been queued since we last asked.
                self._index = None
                return self.index.locate(word)

    def tasks(self, job: JobRecord) -> tuple[list[Task], bool]:
        """Return the job's tasks, and whether Slurm may yet say more of them."""
        with self._lock:
            self.add(job)
            is_new = _key(job) not in self._tasks
            if is_new or (_key(job) in self._open and time.monotonic() > self._due_at):
                self._ask()
            return self._tasks[_key(job)], _key(job) in self._open

    def _ask(self) -> None:
        began, index, jobs = time.monotonic(), self._index, list(self._open.values())
        if index and (
            began > self._due_at or max(j.submitted_at for j in jobs) > self._asked_at - 1
        ):
            self._asked_at = time.time()
            index.refresh()
        found: dict[_Key, list[Task]] = {}
        for task in self.index.tasks(jobs):
            found.setdefault(_key(task.job), []).append(task)
        for key, tasks in found.items():
            if [each.state for each in tasks] != [each.state for each in self._tasks.get(key, ())]:
                self._changed_at[key] = began
            self._tasks[key] = tasks
            is_unsure = any(each.state == "unknown" for each in tasks) and (
                key[1] in self.index.silent or began < self._changed_at[key] + _UNKNOWN_S
            )
            if not (is_unsure or any(each.active for each in tasks)):
                del self._open[key]
        now = time.monotonic()
        pause_s = min(max((now - max(self._changed_at.values())) / 5, _SHORTEST_S), _LONGEST_S)
        self._due_at = now + pause_s + 2 * (now - began)


WATCHER = Watcher()
