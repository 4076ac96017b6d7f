"""Watch a submitted job: its state on standard error, its log on standard output."""

import contextlib
import sys
import time
from collections.abc import Mapping, Set

from ddplaunch.errors import LaunchError, say
from ddplaunch.jobfile.submit import Submission
from ddplaunch.jobfile.units import array_tasks
from ddplaunch.schedulers.slurm import commands, queue

_FORGOTTEN = "FORGOTTEN_BY_SLURM"  # not a success, since nobody knows
_ENDED = {*queue.ENDED, _FORGOTTEN}
READ_INTERVAL_S = 0.25
# The controller is shared, so a job that stays as it is gets asked about less and less often.
_LONGEST_ASK_INTERVAL_S = 10

Record = dict[str, str]


def follow(job: Submission, env: Mapping[str, str], chosen: Set[str] | None = None) -> int:
    """Return the job's status; for an array, that of the first `chosen` task that failed."""
    is_alone = len(chosen or ()) == 1
    asked_for = f"{job.job_id}_{min(chosen)}" if chosen and is_alone else job.job_id
    if job.cluster:
        env = {**env, "SLURM_CLUSTERS": job.cluster}
    tasks: dict[str, Record] = {}  # kept here, as Slurm soon forgets those that have ended
    tails: dict[str, Tail] = {}
    changed_at = time.monotonic()
    while True:
        shown = _ask(asked_for, env)
        records = [record for record in shown if _is_chosen(record, chosen)]
        unfinished = {key for key, task in tasks.items() if task["JobState"] not in _ENDED}
        gone = [tasks.pop(key) for key in unfinished - set(map(_key, records))] if shown else []
        # A range of tasks that wait is gone whenever one of them starts.
        if forgotten := [task for task in gone if _key(task).isdecimal()]:
            records += _recall(job.job_id, forgotten, env)
        for record in records:
            before, tasks[_key(record)] = tasks.get(_key(record)), record
            if before and _describe(before) == _describe(record):
                continue
            for path in _log_paths(job, record):
                tag = None if is_alone else record.get("ArrayTaskId")
                tail = tails.setdefault(path, Tail(path, tag))
                tail.ended = record["JobState"] in _ENDED
                tail.copy()
            say(_describe(record))
            changed_at = time.monotonic()
        if shown and all(record["JobState"] in _ENDED for record in records):
            in_order = sorted(tasks.values(), key=_task_number)
            return next(filter(None, map(_status, in_order)), int(not tasks))
        interval_s = min((time.monotonic() - changed_at) / 5, _LONGEST_ASK_INTERVAL_S)
        for _ in range(2 + int(interval_s / READ_INTERVAL_S)):
            time.sleep(READ_INTERVAL_S)
            for tail in tails.values():
                if not tail.ended:
                    tail.copy()


def _key(record: Record) -> str:
    """Not a task's own id, which changes when it leaves the queue."""
    return record.get("ArrayTaskId", record["JobId"])


def _is_chosen(record: Record, chosen: Set[str] | None) -> bool:
    """Tasks that wait share a record."""
    tasks = map(str, array_tasks(record.get("ArrayTaskId", "")))
    return not chosen or not chosen.isdisjoint(tasks)


def _ask(job_id: str, env: Mapping[str, str]) -> list[Record]:
    """The job's records, one for each array task; none while the controller is away."""
    try:
        return commands.show_job(job_id, env)
    except LaunchError as error:
        if "Invalid job id" in str(error):
            if records := commands.accounted_jobs(job_id, env):
                return records
            raise LaunchError(
                f"Slurm no longer knows job {job_id}. See how it ended with `sacct -j {job_id}`."
            ) from None
        say(f"still waiting for Slurm: {error}")
    return []


def _recall(job_id: str, forgotten: list[Record], env: Mapping[str, str]) -> list[Record]:
    """Under a short MinJobAge, a task may end and be forgotten between two questions."""
    known = {_key(record): record for record in commands.accounted_jobs(job_id, env)}
    unknown = {"JobState": _FORGOTTEN, "ExitCode": "0:0"}
    return [known.get(_key(task), task | unknown) for task in forgotten]


def _log_paths(job: Submission, record: Record) -> list[str]:
    if "BatchHost" not in record:
        return []  # it has not started
    own = {
        **dict.fromkeys("Jj", record["JobId"]),
        "a": record.get("ArrayTaskId", "4294967294"),
        "N": record["BatchHost"].partition(".")[0],
    }
    return [log.path(job.placeholders | own) for log in job.logs]


def _describe(record: Record) -> str:
    name, state = record["JobId"], record["JobState"]
    if "ArrayTaskId" in record:
        name = f"{record['ArrayJobId']}_{record['ArrayTaskId']}"
    detail = ""
    if state == "PENDING" and record["Reason"] != "None":
        detail = f" ({record['Reason']})"
    elif state == "RUNNING":
        detail = f" on {record['NodeList']}"
    elif state in _ENDED and _status(record):
        detail = f" with status {_status(record)}"
    requeues = f", after requeue {record['Restarts']}" if record["Restarts"] != "0" else ""
    return f"job {name}: {state.lower().replace('_', ' ')}{detail}{requeues}"


def _task_number(record: Record) -> int:
    number = record.get("ArrayTaskId", "")
    return int(number) if number.isdecimal() else sys.maxsize


def _status(record: Record) -> int:
    return queue.exit_status(record["ExitCode"], record["JobState"])


class Tail:
    """Copies what is new in a log. An array task's lines are kept whole, and tagged."""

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
        # Opened afresh each time, which is what makes NFS show another host's writes.
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            if file.seek(0, 2) < self._offset:  # a requeue has truncated it
                self._offset = 0
            file.seek(self._offset)
            chunk = file.read(1 << 20)
            self._offset += len(chunk)
            return chunk
        return b""
