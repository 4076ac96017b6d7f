"""Decide how a task stands, from its launches' records and from Slurm's word, if there is one."""

import getpass
import glob
import os
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import psutil

from ddplaunch.base.debug import ignoring
from ddplaunch.jobs.history.records import JobRecord, LaunchRecord
from ddplaunch.jobs.jobfile.log_paths import NO_TASK, Log
from ddplaunch.schedulers.slurm.queue import ENDED, TaskState

_TAIL_BYTES, _LONGEST_LINE = 4096, 400


class Task(NamedTuple):
    """This says how a job, or one task of an array, stands."""

    job: JobRecord
    task: str
    state: str
    active: bool
    status: int | None  # None until it has ended, and if nobody knows
    elapsed_s: int
    restarts: int
    requeues: int
    values: Mapping[str, str]
    note: str  # why it waits, or why it failed
    logs: Sequence[str]
    in_queue: bool = False  # whether Slurm's controller still knows it
    resubmitted_as: str = ""

    @property
    def name(self) -> str:
        return name_of(self.job.job_id, self.task)


def name_of(job_id: str, task: str) -> str:
    return f"{job_id}_{task}" if task else job_id


def judge(
    job: JobRecord, task: str, launches: Sequence[LaunchRecord], slurm: TaskState | None
) -> Task:
    """Work out how a task stands. `launches` are in the order of their start."""
    requeues = max([slurm.requeues if slurm else 0] + [each.requeues for each in launches])
    current = [each for each in launches if each.requeues == requeues]
    if job.interactive and current:  # Its allocation may outlast many commands.
        launches = current = current[-1:]
        slurm = None if current[0].ended_at else slurm
    failed = next((each for each in current if each.status and not each.requeued), None)
    state, status = _state(job, current, failed, slurm)
    active = status is None and state != "unknown"
    logs = _logs(job, task, slurm, launches)

    elapsed_s = sum(_seconds(each) for each in launches if each.requeues < requeues)
    if slurm and not job.interactive:
        elapsed_s += slurm.elapsed_s
    elif current:
        end = time.time() if active else max(each.ended_at for each in current)
        elapsed_s += max(end - current[0].started_at, 0)

    note = slurm.reason if slurm and state == "pending" else ""
    if not active and state != "completed":
        note = (failed and failed.report) or _last_line(logs)
    values = job.values.get(task) or {k: v for each in launches for k, v in each.values.items()}
    return Task(
        job=job,
        task=task,
        state=state,
        active=active,
        status=status,
        elapsed_s=round(elapsed_s),
        restarts=sum(each.restarts for each in launches),
        requeues=requeues,
        values=values,
        note=note,
        logs=logs,
    )


def _state(
    job: JobRecord,
    current: Sequence[LaunchRecord],
    failed: LaunchRecord | None,
    slurm: TaskState | None,
) -> tuple[str, int | None]:
    # A job file that goes on after a launch has failed may well end with status 0.
    if slurm and not (slurm.state == "COMPLETED" and failed):
        return slurm.state.lower().replace("_", " "), slurm.status if slurm.state in ENDED else None
    if failed:
        return "stopped" if failed.stopped else "failed", failed.status
    if not job.cluster and any(map(is_running_here, current)):
        return "running", None
    if not current or any(each.requeued or not each.ended_at for each in current):
        return "unknown", None
    # A script may answer a cancel or the time limit with status 0, its work unfinished.
    return ("stopped", 1) if any(each.stopped for each in current) else ("completed", 0)


def is_running_here(launch: LaunchRecord) -> bool:
    if launch.ended_at or launch.host != os.uname().nodename:
        return False
    with ignoring(psutil.Error):
        process = psutil.Process(launch.pid)
        is_same = process.create_time() < launch.started_at + 2  # A pid is given out again.
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    return False


def _seconds(launch: LaunchRecord) -> float:
    return max(launch.ended_at - launch.started_at, 0)


def shared_placeholders(job: JobRecord) -> dict[str, str]:
    """Return the values of %A, %u and %x, which all of a job's tasks share."""
    return {"A": job.job_id, "u": getpass.getuser(), "x": job.name}


def _logs(
    job: JobRecord, task: str, slurm: TaskState | None, launches: Sequence[LaunchRecord]
) -> list[str]:
    """Return a task's log paths. An unknown placeholder stays, unless one file alone fits."""
    places: list[TaskState | LaunchRecord] = [*launches, slurm] if slurm else list(launches)
    own_id = next((each.own_id for each in places if each.own_id), "") if task else job.job_id
    host = next((each.host for each in reversed(places) if each.host), "").partition(".")[0]
    known = {**shared_placeholders(job), "a": task or NO_TASK, "j": own_id, "J": own_id, "N": host}
    paths = []
    for folder, pattern in job.logs:
        path = Log(folder, pattern).path(
            {letter: value for letter, value in known.items() if value}
        )
        if "%N" in path and len(found := glob.glob(glob.escape(path).replace("%N", "*"))) == 1:
            path = found[0]
        paths.append(path)
    return paths


def _last_line(logs: Sequence[str]) -> str:
    """Return the log's last line, to explain a failure that left no report."""
    for path in filter(os.path.isfile, reversed(logs)):
        with ignoring(OSError), open(path, "rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            if lines := file.read().decode(errors="replace").strip().splitlines():
                return lines[-1].removeprefix("ddplaunch: ")[:_LONGEST_LINE]
    return ""
