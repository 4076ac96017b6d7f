"""Follow a submitted job, with its state on standard error and its log on standard output."""

import os
import sys
import time
from collections.abc import Mapping, Set

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError, say
from ddplaunch.base.ranges import compress_numbers
from ddplaunch.jobs.jobfile.submit import Submission
from ddplaunch.jobs.jobfile.units import array_tasks
from ddplaunch.schedulers.slurm import queue
from ddplaunch.schedulers.slurm.env import env_for_cluster
from ddplaunch.schedulers.slurm.file_names import NO_TASK
from ddplaunch.schedulers.slurm.queue import TaskState

_FORGOTTEN = "FORGOTTEN_BY_SLURM"  # This is no success, since nobody knows how the task ended.
_ENDED = {*queue.ENDED, _FORGOTTEN}
READ_INTERVAL_S = 0.25
# The controller is shared, so a job that stays as it is gets asked about less and less often.
_LONGEST_ASK_INTERVAL_S = 10

States = dict[str, TaskState]  # by task number, which is empty outside an array


def follow(job: Submission, env: Mapping[str, str], chosen: Set[str] | None = None) -> int:
    """Stream a job's logs until it ends, and return the status of its first task that failed."""
    env = env_for_cluster(job.cluster, env)
    is_alone = len(chosen or ()) == 1
    known: States = {}  # Slurm soon forgets the tasks that have ended, so they are kept here.
    tails: dict[str, Tail] = {}
    changed_at = time.monotonic()
    while True:
        states = _ask(job.job_id, known, env)
        changes: dict[str, list[str]] = {}
        for task, state in states.items():
            if chosen and task not in chosen:
                continue
            before, known[task] = known.get(task), state
            if before and _describe(before) == _describe(state):
                continue
            changes.setdefault(_describe(state), []).append(task)
            for path in _log_paths(job, task, state):
                tail = tails.setdefault(path, Tail(path, None if is_alone else task))
                tail.ended = state.state in _ENDED
                tail.copy()
        for change, tasks in changes.items():
            numbers = f"_{compress_numbers(map(int, tasks))}" if tasks[0] else ""
            say(f"job {job.job_id}{numbers}: {change}")
            changed_at = time.monotonic()
        if states and all(state.state in _ENDED for state in known.values()):
            statuses = [known[task].status for task in sorted(known, key=lambda n: int(n or 0))]
            return next(filter(None, statuses), 0) if known else 1
        interval_s = min((time.monotonic() - changed_at) / 5, _LONGEST_ASK_INTERVAL_S)
        for _ in range(2 + int(interval_s / READ_INTERVAL_S)):
            time.sleep(READ_INTERVAL_S)
            for tail in tails.values():
                if not tail.ended:
                    tail.copy()


def _ask(job_id: str, known: States, env: Mapping[str, str]) -> States:
    """Ask squeue about a job, then sacct. Return nothing while the controller is away."""
    try:
        queued = queue.queued(job_id, env)
    except LaunchError as error:
        say(f"still waiting for Slurm: {error}")
        return {}
    # Under a short MinJobAge, a task may end and be forgotten between two questions.
    gone = [task for task in known if task not in queued and known[task].state not in _ENDED]
    if queued and not gone:
        return queued
    accounted: States = {}
    for _, tasks, state in queue.accounted([job_id], env):
        for task in array_tasks(tasks) or [""]:
            # A task's own line is newer than that of the range in which it waited.
            if task == tasks or task not in accounted:
                accounted[task] = state
    if not queued and not accounted:
        raise LaunchError(
            f"Slurm no longer knows job {job_id}. See how it ended with `sacct -j {job_id}`."
        )
    for task in gone:
        queued[task] = accounted.get(task) or known[task]._replace(state=_FORGOTTEN, status=1)
    return queued or accounted


def _log_paths(job: Submission, task: str, state: TaskState) -> list[str]:
    if not state.host:  # The task has not started.
        return []
    host = state.host.partition(".")[0]
    own = {"J": state.own_id, "j": state.own_id, "a": task or NO_TASK, "N": host}
    return [log.path(job.placeholders | own) for log in job.logs]


def _describe(task: TaskState) -> str:
    text = task.state.lower().replace("_", " ")
    if task.state == "PENDING" and task.reason:
        text += f" ({task.reason})"
    elif task.state == "RUNNING":
        text += f" on {task.nodes}"
    elif task.state in _ENDED and task.status:
        text += f" with status {task.status}"
    return f"{text}, after requeue {task.requeues}" if task.requeues else text


class Tail:
    """This copies what is new in a log. It keeps an array task's lines whole, and tags them."""

    def __init__(self, path: str, task: str | None) -> None:
        self._path, self._offset, self._unfinished = path, 0, b""
        self._tag = f"[{task}] ".encode() if task else b""
        self.ended = False

    def copy(self) -> None:
        while chunk := self._read():
            if self._tag:
                *lines, self._unfinished = (self._unfinished + chunk).split(b"\n")
                chunk = b"".join(self._tag + line + b"\n" for line in lines)
            sys.stdout.buffer.write(chunk)
        if self.ended and self._unfinished:
            sys.stdout.buffer.write(self._tag + self._unfinished + b"\n")
            self._unfinished = b""
        sys.stdout.buffer.flush()

    def _read(self) -> bytes:
        # NFS shows another host's writes only to a reader that opens the file afresh.
        with ignoring(OSError), open(self._path, "rb") as file:
            if file.seek(0, os.SEEK_END) < self._offset:  # A requeue has truncated it.
                self._offset = 0
            file.seek(self._offset)
            chunk = file.read(1 << 20)
            self._offset += len(chunk)
            return chunk
        return b""
