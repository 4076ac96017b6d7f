"""Find the user's jobs, and how their tasks stand, in the records and in Slurm.

The number of calls to Slurm is fixed, however many jobs there are.
"""

import functools
import getpass
import glob
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import psutil

from ddplaunch.base.debug import debug, ignoring
from ddplaunch.base.errors import LaunchError, UsageError
from ddplaunch.base.ranges import compress_numbers
from ddplaunch.jobs.history import by_hand, records
from ddplaunch.jobs.history.records import JobFolder, JobRecord, LaunchRecord
from ddplaunch.jobs.jobfile.log_paths import Log
from ddplaunch.jobs.jobfile.units import array_tasks
from ddplaunch.schedulers.slurm import queue
from ddplaunch.schedulers.slurm.env import env_for_cluster
from ddplaunch.schedulers.slurm.file_names import NO_TASK
from ddplaunch.schedulers.slurm.queue import ENDED, Row, TaskState

_TAIL_BYTES, _LONGEST_LINE = 4096, 400
RECENT_JOBS, RECENT_OTHER_RUNS = 20, 5

Key = tuple[str, str]  # a cluster and a job's id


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
    in_queue: bool = False  # whether Slurm's controller still knows it
    resubmitted_as: str = ""

    @property
    def name(self) -> str:
        return _name_of(self.job.job_id, self.task)


def _name_of(job_id: str, task: str) -> str:
    return f"{job_id}_{task}" if task else job_id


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
    known = {letter: value for letter, value in known.items() if value}
    paths = []
    for folder, pattern in job.logs:
        path = Log(folder, pattern).path(known)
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


class JobIndex:
    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self.cluster = ""  # the one that this host's commands reach
        self.silent: dict[str, LaunchError] = {}  # the clusters that could not be asked
        self._queue: dict[Key, dict[str, Row]] = {}
        self._asked: set[str] = set()
        try:
            self.cluster = queue.cluster_name(env)
            self._ask_queue(self.cluster)
        except LaunchError as error:
            debug(f"cannot ask Slurm: {error}")
            self.silent[""] = error

    def env_for(self, cluster: str) -> Mapping[str, str]:
        return self._env if cluster == self.cluster else env_for_cluster(cluster, self._env)

    def _ask_queue(self, cluster: str) -> None:
        if not cluster or cluster in self._asked:
            return
        self._asked.add(cluster)
        try:
            if "" in self.silent:
                raise self.silent[""]
            for row in queue.my_tasks(self.env_for(cluster)):
                self._queue.setdefault((cluster, row["ArrayJobID"]), {})[row["ArrayTaskID"]] = row
        except LaunchError as error:
            self.silent[cluster] = error

    def _jobs(self, folders: Iterable[JobFolder]) -> tuple[list[JobRecord], list[JobRecord]]:
        """Return the jobs that are recorded, and those that only the queue knows."""
        jobs = [job for folder in folders if (job := folder.job())]
        recorded = {(job.cluster, job.job_id) for job in jobs}
        others = [
            by_hand.from_queue(next(iter(rows.values())), cluster)
            for (cluster, job_id), rows in self._queue.items()
            if (cluster, job_id) not in recorded
        ]
        return jobs, others

    def recent(self, everything: bool) -> list[JobRecord]:
        """Return the recent jobs and all that have yet to end, with the newest last."""
        recorded, others = self._jobs(records.job_folders())
        jobs = sorted(recorded + [job for job in others if _launches_us(job.job_file)], key=_age)
        newest = [job for job in jobs if job.cluster][-RECENT_JOBS:]
        newest += [job for job in jobs if not job.cluster][-RECENT_OTHER_RUNS:]
        return [job for job in jobs if everything or job in newest or self._is_active(job)]

    def _is_active(self, job: JobRecord) -> bool:
        rows = self._queue.get((job.cluster, job.job_id), {})
        return any(row["State"] not in ENDED for row in rows.values())

    def find(self, word: str) -> tuple[JobRecord, list[Task]]:
        """Find a job and its tasks by a job's id, a task's id, or the newest job's name."""
        match = re.fullmatch(r"([0-9]+)(?:_([0-9]+|\[[0-9,:-]+\]))?", word)
        job_id, chosen = (match[1], match[2]) if match else (word, None)
        folders = list(records.job_folders())
        named = [each for each in folders if os.path.basename(each.path).startswith(f"{job_id}@")]
        fitting = [job for jobs in self._jobs(named) for job in jobs if job.job_id == job_id]
        if not fitting:
            every = [job for jobs in self._jobs(folders) for job in jobs]
            fitting = [job for job in every if job.name == word]
        if not fitting:
            raise self._unknown(word)
        job = max(fitting, key=lambda job: (bool(match) and job.cluster == self.cluster, _age(job)))
        tasks = self.tasks([job])
        if chosen:
            wanted = set(array_tasks(chosen))
            if missing := wanted - {each.task for each in tasks}:
                task = min(missing, key=int)
                if not tasks[0].task:
                    raise UsageError(f"job {job.job_id} is no array. Name it without `_{task}`.")
                known = compress_numbers(int(each.task) for each in tasks)
                raise UsageError(f"job {job.job_id} has no task {task}. Choose from {known}.")
            tasks = [each for each in tasks if each.task in wanted]
        return job, tasks

    def _unknown(self, word: str) -> UsageError:
        for (_, job_id), rows in self._queue.items():
            for task in (task for task, row in rows.items() if row["JobID"] == word):
                return UsageError(f"{word} is an array's task. Name it as {job_id}_{task}.")
        unasked = " (Slurm could not be asked)" if "" in self.silent else ""
        return UsageError(
            f"no job {word!r} of yours is recorded or queued{unasked}. "
            "Give an id or a name from `ddplaunch status --all`."
        )

    def tasks(self, jobs: Sequence[JobRecord]) -> list[Task]:
        """Return every task of these jobs, and ask sacct about those whose state is unknown."""
        for job in jobs:
            self._ask_queue(job.cluster)
        known = [_Known(job, self._queue.get((job.cluster, job.job_id), {})) for job in jobs]
        for cluster in {job.cluster for job in jobs} - {"", *self.silent}:
            if gaps := {k.job.job_id: k for k in known if k.job.cluster == cluster and k.has_gap}:
                for job_id, tasks, state in queue.accounted(gaps, self.env_for(cluster)):
                    if job_id in gaps:
                        gaps[job_id].add_accounted(tasks, state)
        return [task for each in known for task in each.conclude()]


class _Known:
    def __init__(self, job: JobRecord, rows: Mapping[str, Row]) -> None:
        self.job, self._folder = job, JobFolder.of(job.job_id, job.cluster)
        self._launches: dict[str, list[LaunchRecord]] = {}
        self._resubmitted: dict[str, str] = {}
        self._ends: dict[str, TaskState] = {}
        names = set(self._folder.names())
        for name in sorted(names, key=lambda name: (len(name), name)):
            self._read(name, names)
        self._queued = {task: queue.state_of(row) for task, row in rows.items()}
        # A task that had ended may have been requeued by hand since.
        self._states = {
            task: state
            for task, state in self._ends.items()
            if all(each.requeues <= state.requeues for each in self._launches.get(task, ()))
        } | self._queued

    def _read(self, name: str, names: set[str]) -> None:
        folder = self._folder
        if name.startswith(records.LAUNCH) and (launch := folder.read(name, LaunchRecord)):
            so_far = name.replace(records.LAUNCH, records.RESTARTS)
            if so_far in names and (lead := folder.read(so_far, records.RestartsRecord)):
                launch = launch._replace(restarts=max(launch.restarts, lead.restarts))
            self._launches.setdefault(launch.task, []).append(launch)
        elif name.startswith(records.RESUBMISSION):
            if again := folder.read(name, records.ResubmissionRecord):
                self._resubmitted |= {task: _name_of(again.job_id, task) for task in again.tasks}
        elif name == records.ENDS and (ends := folder.read(name, records.EndsRecord)):
            with ignoring(TypeError):
                self._ends = {k: records.from_fields(TaskState, v) for k, v in ends.tasks.items()}

    def _tasks(self) -> list[str]:
        tasks = {*self.job.tasks, *self._launches, *self._states} or {""}
        return sorted(tasks, key=lambda task: (len(task), task))

    @property
    def has_gap(self) -> bool:
        return any(task not in self._states for task in self._tasks())

    def add_accounted(self, tasks: str, state: TaskState) -> None:
        """Take from accounting how some tasks ended, if nothing else tells."""
        if state.state not in ENDED:  # Accounting lags behind the controller.
            return
        for task in array_tasks(tasks) or [""]:
            requeues = max((each.requeues for each in self._launches.get(task, ())), default=0)
            self._states.setdefault(task, state._replace(requeues=requeues))

    def conclude(self) -> list[Task]:
        """Return the job's tasks, and store how they ended for when Slurm has forgotten."""
        job = self.job
        ends = {task: state for task, state in self._states.items() if state.state in ENDED}
        if ends != self._ends and os.path.isdir(self._folder.path):
            with ignoring(OSError):
                record = records.EndsRecord({task: end._asdict() for task, end in ends.items()})
                self._folder.write(records.ENDS, record)
        tasks = []
        for task in self._tasks():
            launches = sorted(self._launches.get(task, ()), key=lambda each: each.started_at)
            judged = _judge(job, task, launches, self._states.get(task))
            again = self._resubmitted.get(task, "")
            tasks.append(judged._replace(in_queue=task in self._queued, resubmitted_as=again))
        return tasks if job.values else _with_differing_values(tasks)


def _with_differing_values(tasks: list[Task]) -> list[Task]:
    """Keep only the values that differ between tasks, which shows a sweep written by hand."""
    given = [task.values for task in tasks if task.values]
    keys = {key for values in given for key in values}
    swept = {key for key in keys if len({values.get(key) for values in given}) > 1}
    return [t._replace(values={k: v for k, v in t.values.items() if k in swept}) for t in tasks]


def _age(job: JobRecord) -> tuple[int, int, str]:
    return int(job.submitted_at), len(job.job_id) if job.cluster else 0, job.job_id


@functools.cache
def _launches_us(job_file: str) -> bool:
    """Tell whether a job file mentions ddplaunch, for a queued job that has no record yet."""
    if os.path.isfile(job_file):
        with ignoring(OSError), open(job_file, "rb") as file:
            return b"ddplaunch" in file.read(1 << 20)
    return False
