"""Work out how a job's tasks stand, from its records and from what Slurm says."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import psutil

from ddplaunch.base.debug import ignoring
from ddplaunch.jobs.history import records
from ddplaunch.jobs.history.records import CLOCKS_DIFFER_S, JobFolder, JobRecord, LaunchRecord
from ddplaunch.jobs.jobfile.log_paths import Log
from ddplaunch.jobs.jobfile.units import array_tasks
from ddplaunch.schedulers.slurm import queue
from ddplaunch.schedulers.slurm.file_names import NO_TASK
from ddplaunch.schedulers.slurm.queue import ENDED, Accounted, Row, TaskState

_TAIL_BYTES, _LONGEST_LINE = 4096, 400
_LATE_S = 5


class Task(NamedTuple):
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
    launches: Sequence[LaunchRecord]  # in the order of their start
    slurm: TaskState | None
    resubmitted_as: str = ""

    @property
    def name(self) -> str:
        return name_of(self.job.job_id, self.task)

    @property
    def has_failed(self) -> bool:
        return not self.active and self.state not in ("completed", "unknown")


def name_of(job_id: str, task: str) -> str:
    return f"{job_id}_{task}" if task else job_id


def exit_status(tasks: Iterable[Task]) -> int:
    """Return the status of the first task that has not completed."""
    return next((task.status or 1 for task in tasks if task.state != "completed"), 0)


def _judge(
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

    earlier = [each for each in launches if each.requeues < requeues]
    elapsed_s = sum(max(each.ended_at - each.started_at, 0) for each in earlier)
    if slurm and not job.interactive:
        elapsed_s += slurm.elapsed_s
    elif current:
        end = time.time() if active else max(each.ended_at for each in current)
        elapsed_s += max(end - current[0].started_at, 0)

    note = slurm.reason if slurm and state == "pending" else ""
    if not active and state != "completed":
        note = (failed and failed.report) or _last_line(logs)
    if not active and slurm and slurm.reason.startswith("Dependency") and not launches:
        which = f" ({', '.join(job.waits_for)})" if job.waits_for else ""
        note = f"a job that it waited for{which} did not succeed"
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
        launches=launches,
        slurm=slurm,
    )


def _judge_packed(whole: Task, task: str, launches: Sequence[LaunchRecord]) -> Task:
    """Work out how a packed sweep's task stands. `whole` is the job that it shares."""
    latest = list({each.key: each for each in launches}.values())  # A job may run several sweeps.
    are_over = [each.ended_at and not (each.requeued or each.stopped) for each in latest]
    failed = next((each for each in latest if each.status and not each.requeued), None)
    began = max((each.started_at for each in whole.launches), default=0) - _LATE_S
    is_running = whole.state == "running" and any(
        each.started_at > began and not each.ended_at for each in latest
    )
    state, status, note = whole.state, whole.status, whole.note
    if latest and all(are_over):
        state, status, note = (
            ("failed", failed.status, failed.report) if failed else ("completed", 0, "")
        )
    elif whole.active:
        state = "running" if is_running else "pending"
    elif whole.state == "completed":
        state, status = "unknown", None
    now = time.time() if is_running else 0
    return whole._replace(
        task=task,
        state=state,
        active=whole.active and status is None,
        status=status,
        elapsed_s=round(
            sum(
                max((each.ended_at or (now if each in latest else 0)) - each.started_at, 0)
                for each in launches
            )
        ),
        restarts=sum(each.restarts for each in launches),
        requeues=max((each.requeues for each in launches), default=0),
        values=whole.job.values.get(task, {}),
        note=note,
        logs=list(dict.fromkeys(each.log for each in launches))
        or ([] if whole.active else whole.logs),
        launches=launches,
        slurm=whole.slurm and whole.slurm._replace(nodes=latest[-1].host if latest else ""),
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
    if not job.cluster and any(map(_is_running_here, current)):
        return "running", None
    if not current or any(each.requeued or not each.ended_at for each in current):
        return "unknown", None
    # A script may answer a cancel or the time limit with status 0, its work unfinished.
    return ("stopped", 1) if any(each.stopped for each in current) else ("completed", 0)


def _is_running_here(launch: LaunchRecord) -> bool:
    if launch.ended_at or launch.host != os.uname().nodename:
        return False
    with ignoring(psutil.Error):
        process = psutil.Process(launch.pid)
        is_same = process.create_time() < launch.started_at + 2  # A pid is given out again.
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    return False


def _logs(
    job: JobRecord, task: str, slurm: TaskState | None, launches: Sequence[LaunchRecord]
) -> list[str]:
    places: list[TaskState | LaunchRecord] = [*launches, slurm] if slurm else list(launches)
    own_id = next((each.own_id for each in places if each.own_id), "") if task else job.job_id
    host = next((each.host for each in reversed(places) if each.host), "").partition(".")[0]
    known = {"A": job.job_id, "u": queue.user_name(), "x": job.name, "a": task or NO_TASK}
    known |= {
        letter: value for letter, value in zip("jJN", (own_id, own_id, host), strict=True) if value
    }
    starts = range(max((each.requeues for each in places), default=0) + 1)
    paths = (
        Log(folder, pattern).find(known | {"r": str(start)})
        for folder, pattern in job.logs
        for start in (starts if "r" in pattern.partition("%")[2] else [0])
    )
    return list(dict.fromkeys(paths))


def _last_line(logs: Sequence[str]) -> str:
    """Return the log's last line, to explain a failure that left no report."""
    for path in filter(os.path.isfile, reversed(logs)):
        with ignoring(OSError), open(path, "rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            if lines := file.read().decode(errors="replace").strip().splitlines():
                return lines[-1].removeprefix("ddplaunch: ")[:_LONGEST_LINE]
    return ""


class Known:
    """All that is known of one job. `ends` is what Slurm has said before, and is kept current."""

    def __init__(self, job: JobRecord, rows: Mapping[str, Row], ends: dict[str, TaskState]) -> None:
        self.job, self._ends = job, ends
        self._launches: dict[str, list[LaunchRecord]] = {}
        self._resubmitted: dict[str, str] = {}
        self._stored: dict[str, TaskState] = {}
        for folder in JobFolder.all_of(job):
            names = set(folder.names())
            for name in sorted(names, key=lambda name: (len(name), name)):
                self._read(folder, name, names)
        # A task that had ended may have been requeued by hand since.
        self._states = {
            task: state
            for task, state in (self._stored | ends).items()
            if all(each.requeues <= state.requeues for each in self._launches.get(task, ()))
        } | {task: queue.state_of(row) for task, row in rows.items()}
        self._has_answer = bool(rows)

    def _read(self, folder: JobFolder, name: str, names: set[str]) -> None:
        if name.startswith(records.LAUNCH) and (launch := folder.read(name, LaunchRecord)):
            so_far = name.replace(records.LAUNCH, records.RESTARTS)
            if so_far in names and (lead := folder.read(so_far, records.RestartsRecord)):
                launch = launch._replace(restarts=max(launch.restarts, lead.restarts))
            self._launches.setdefault(launch.task, []).append(launch)
        elif name.startswith(records.PACK) and (pack := folder.read(name, records.PackRecord)):
            values = {**self.job.values, **pack.values}
            self.job = self.job._replace(packed=True, tasks=list(values), values=values)
        elif name.startswith(records.RESUBMISSION):
            if again := folder.read(name, records.ResubmissionRecord):
                self._resubmitted |= {task: name_of(again.job_id, task) for task in again.tasks}
        elif name == records.ENDS and (ends := folder.read(name, records.EndsRecord)):
            with ignoring(TypeError):
                self._stored = {k: records.from_fields(TaskState, v) for k, v in ends.tasks.items()}

    def _tasks(self) -> list[str]:
        if self.job.packed:  # Slurm knows only the job.
            return [""]
        tasks = {*self.job.tasks, *self._launches, *self._states}
        return sorted(tasks - {""} or {""}, key=lambda task: (len(task), task))

    def _state_of(self, task: str) -> TaskState | None:
        # An array's tasks that are cancelled together, before they start, share one row.
        return self._states.get(task) or (None if task in self._launches else self._states.get(""))

    @property
    def has_gap(self) -> bool:
        return not all(map(self._state_of, self._tasks()))

    def add_accounted(self, rows: Iterable[Accounted]) -> None:
        """Take from accounting how tasks ended, if nothing else tells."""
        # A task's own row is newer than that of the range in which it waited.
        for row in sorted(rows, key=lambda row: not row.tasks.isdecimal()):
            # Slurm gives out ids again, so the row may be a later job's, or an earlier one's.
            if (
                row.name != self.job.name
                or row.submitted_at < self.job.submitted_at - CLOCKS_DIFFER_S
            ):
                continue
            self._has_answer = True
            for task in array_tasks(row.tasks) or [""]:
                launches = self._launches.get(task, ())
                last = max(launches, key=lambda each: each.started_at, default=LaunchRecord())
                if last.requeued or not 0 < last.ended_at < row.submitted_at - _LATE_S:
                    self._states.setdefault(task, row.state._replace(requeues=last.requeues))

    def conclude(self) -> list[Task]:
        """Return the job's tasks, and store how they ended for when Slurm has forgotten."""
        tasks = list(map(self._conclude, self._tasks()))
        self._ends.clear()
        self._ends |= {task: state for task, state in self._states.items() if state.state in ENDED}
        folder = JobFolder.of(self.job.job_id, self.job.cluster)
        if self._ends != self._stored and os.path.isdir(folder.path):
            with ignoring(OSError):
                ends = {task: end._asdict() for task, end in self._ends.items()}
                folder.write(records.ENDS, records.EndsRecord(ends))
        if self.job.packed:
            return self._unpacked(tasks[0])
        return tasks if self.job.values else _with_differing_values(tasks)

    def _unpacked(self, whole: Task) -> list[Task]:
        """Return the tasks, and the job too if they do not tell how it stands."""
        tasks = [
            _judge_packed(whole, task, self._launches_of(task))._replace(
                resubmitted_as=self._resubmitted.get(task, "")
            )
            for task in sorted(self.job.tasks, key=int)
        ]
        is_told = any(each.active if whole.active else each.status for each in tasks)
        return (
            tasks if tasks and (is_told or not (whole.active or whole.status)) else [*tasks, whole]
        )

    def _launches_of(self, task: str) -> list[LaunchRecord]:
        return sorted(self._launches.get(task, ()), key=lambda each: each.started_at)

    def _conclude(self, task: str) -> Task:
        launches = self._launches_of(task)
        judged = _judge(self.job, task, launches, self._state_of(task))
        # Slurm keeps no trace of one task of an array that is cancelled while it waits.
        has_vanished = task and self._has_answer and judged.state == "unknown" and not launches
        can_tell = self._launches or not any("%" in log for log in judged.logs)
        if has_vanished and can_tell and not any(map(os.path.exists, judged.logs)):
            self._states[task] = TaskState("CANCELLED", 1)
            judged = _judge(self.job, task, launches, self._states[task])
        return judged._replace(resubmitted_as=self._resubmitted.get(task, ""))


def _with_differing_values(tasks: list[Task]) -> list[Task]:
    """Keep only the values that differ between tasks, which shows a sweep written by hand."""
    given = [task.values for task in tasks if task.values]
    keys = {key for values in given for key in values}
    swept = {key for key in keys if len({values.get(key) for values in given}) > 1}
    return [t._replace(values={k: v for k, v in t.values.items() if k in swept}) for t in tasks]
