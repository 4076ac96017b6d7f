"""Record a launch from inside it. The work is done in threads, so a job never waits long for it."""

import concurrent.futures
import copy
import os
import re
import time
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from ddplaunch import schedulers
from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError
from ddplaunch.base.options import Options, Startup
from ddplaunch.base.processes import FRAMES_VARIABLE, LAUNCH_VARIABLE, OUTER_VARIABLE
from ddplaunch.base.threads import in_background
from ddplaunch.detect.entry import Entry
from ddplaunch.jobs.history import by_hand, records, start_warnings
from ddplaunch.jobs.history.records import CLOCKS_DIFFER_S, JobFolder, JobRecord, LaunchRecord
from ddplaunch.jobs.jobfile import placeholders, snapshot_paths
from ddplaunch.report.result import Observer, RunResult
from ddplaunch.report.text import describe_run
from ddplaunch.report.usage import UsageRecord
from ddplaunch.schedulers.interface import Advice
from ddplaunch.schedulers.slurm import queue
from ddplaunch.schedulers.slurm.env import JobIdentity

_WAIT_S = 2
_LONGEST_REPORT, _LONGEST_TRACE = 400, 1 << 14
_VARYING = re.compile(r"_|SHLVL|OLDPWD|(SLURM|SRUN|PMI|OMPI|HYDRA)\w*")
_NUMBER = re.compile(r"[-+]?(\d{1,9}\.?\d*|\.\d+)([eE][-+]?\d+)?|[Tt]rue|[Ff]alse")


class _Place(NamedTuple):
    folder: JobFolder
    task: str
    requeues: int
    job_started_at: float = 0


class Recorder(Observer):
    def __init__(
        self, entry: Entry, options: Options, env: Mapping[str, str], local_id: str
    ) -> None:
        """Prepare the record. `local_id` names the run if it is in no Slurm job."""
        self._entry, self._env = entry, env
        self._recovery = options.recovery
        self._is_outermost = OUTER_VARIABLE not in env and FRAMES_VARIABLE not in env
        slurm = JobIdentity.of(env)
        # An allocation at a terminal may see many sweeps, so each gets an id of its own.
        is_own_run = options.placement.pack and env.get("ENVIRONMENT") != "BATCH"
        self._launch = LaunchRecord(
            own_id="" if is_own_run else slurm.own_id,
            host=slurm.host or os.uname().nodename,
            pid=os.getpid(),
            values=_harmless_values(entry, options.startup),
            started_at=time.time(),
        )
        # The lead writes a part of the record, under the names that the outermost process chose.
        self._command, _, their_id = env.get(LAUNCH_VARIABLE, "").partition(" ")
        self._local_id = their_id or local_id
        self.name = "_".join(filter(None, [slurm.job_id, slurm.task]))
        self.name = self.name if self._launch.own_id else self._local_id
        self._pack: records.PackRecord | None = None
        self._place: _Place | None = None
        self._last_step: concurrent.futures.Future[None] | None = None
        self._warning: concurrent.futures.Future[None] | None = None
        self._warn: Callable[[str], None] | None = None

    def note_tasks(self, values: Mapping[str, Mapping[str, str]]) -> None:
        if "_" not in self.name:  # A task of an array is recorded as one, whatever it runs.
            self._pack = records.PackRecord(values)

    def of_task(self, number: int, starts: int, key: str, log: str) -> Observer:
        if not self._pack:
            return Observer()
        cluster = JobIdentity.of(self._env).cluster if self._launch.own_id else ""
        task = copy.copy(self)
        task._place = _Place(JobFolder.of(self.name, cluster), str(number), starts)
        task._env, task._is_outermost, task._pack = {}, True, None
        task._command = f"{zlib.crc32(key.encode()):08x}"
        task._launch = LaunchRecord(host=self._launch.host, started_at=time.time(), log=log)
        return task

    def began(self, warn: Callable[[str], None]) -> None:
        if not self._records_for_all():
            return
        self._warn, first_step = warn, self._write(records.LAUNCH, self._launch)
        if self._pack:
            self._write(records.PACK, self._pack)

        def check() -> None:
            self._say(start_warnings.of_scontrol(self._entry, self._recovery, self._env))
            if snapshot := snapshot_paths.in_use(self._env):
                self._say(start_warnings.of_shell(self._entry, snapshot))
            if first_step.exception() is None and self._place:
                self._say(start_warnings.of_code(self._place.folder, self._env))
                self._note_code(self._place.folder)

        self._warning = in_background(check) if self._launch.own_id else None

    def _note_code(self, folder: JobFolder) -> None:
        """Describe the code of a job from plain sbatch, at its first start."""
        from ddplaunch.jobs.history.submission import with_code  # Most launches have no need.

        job = folder.job()
        if job and job.by_hand and not job.interactive and records.CODE not in folder.names():
            job, code = with_code(job, self._entry, os.getcwd())
            folder.write(records.CODE, code)
            folder.write(records.FOUND, job)

    def restarted(self, restarts: int) -> None:
        if restarts:
            self._write(records.RESTARTS, records.RestartsRecord(restarts))

    def used(self, usage: UsageRecord) -> None:
        self._write(records.USAGE, usage)

    def finish_warning(self) -> None:
        if self._warning:
            if snapshot := snapshot_paths.in_use(self._env):
                looking = in_background(lambda: self._warn_of_results(snapshot))
                concurrent.futures.wait([looking], _WAIT_S)
            left_s = self._launch.started_at + _WAIT_S - time.time()
            concurrent.futures.wait([self._warning], max(left_s, 0))
        self._warn = None

    def _warn_of_results(self, snapshot: snapshot_paths.Snapshot) -> None:
        with ignoring(OSError):
            self._say(start_warnings.of_results(snapshot))

    def ended(self, result: RunResult) -> None:
        if not self._is_outermost:
            return
        if not self._records_for_all():
            # It reports for a lost lead, or ran alone. Its success must not hide a failure.
            if not result.status:
                return
            self._command = self._command.removesuffix("-other") + "-other"
        report = describe_run(result._replace(summaries=()), Advice()) if result.status else ""
        last_line = re.split(r"(?m)^ddplaunch: (?:failed: |error: )?", report)[-1]
        failure = result.failure
        self._launch = self._launch._replace(
            ended_at=time.time(),
            status=result.status,
            restarts=result.restarts,
            requeued=result.requeue,
            stopped=result.terminated,
            report=last_line[:_LONGEST_REPORT],
            rank=min(failure.ranks, default=-1) if failure else -1,
            trace=failure.trace.text[-_LONGEST_TRACE:] if failure and failure.trace else "",
        )
        self._write(records.LAUNCH, self._launch)

    def close(self, result: RunResult) -> None:
        """Record `result` if this process printed no report, and wait briefly for the writes."""
        if self._last_step and not self._launch.ended_at and self._records_for_all():
            self.ended(result)
        if self._last_step:
            concurrent.futures.wait([self._last_step], _WAIT_S)

    def refused(self, error: LaunchError) -> None:
        """Record a launch that ended with an error of ours.

        A mistake at the terminal does not count as a run, but one that waited in the queue does.
        """
        if self._last_step or (self._env.get("ENVIRONMENT") == "BATCH" and self._records_for_all()):
            self.ended(RunResult.of_error(error))
        self.close(RunResult.of_error(error))

    def _records_for_all(self) -> bool:
        """Tell whether this is the one process that records the launch."""
        with ignoring(LaunchError):
            task = schedulers.detect(self._env).task
            return self._is_outermost and (task is None or task.leads)
        return False

    def _say(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if warn := self._warn:
                warn(f"warning: {warning}")

    def _write(self, kind: str, record: NamedTuple) -> "concurrent.futures.Future[None]":
        """Write after all earlier writes. An error stays in the future, so it fails no job."""
        before = self._last_step

        def write() -> None:
            if before:
                before.exception()
            self._place = self._place or self._find_place()
            folder, task, requeues, started_at = self._place
            placed = record
            if isinstance(record, LaunchRecord):
                placed = record._replace(
                    task=task, requeues=requeues, key=self._command, job_started_at=started_at
                )
            folder.write(f"{kind}{task}-{requeues}-{self._command}", placed)
            if not before and not self._launch.log:
                folder.bound_launches(task)

        self._last_step = in_background(write)
        return self._last_step

    def _find_place(self) -> _Place:
        """Find the job's folder, and describe the job there unless that has been done."""
        env, now = self._env, self._launch.started_at
        name = placeholders.name_of(self._entry)
        job = JobRecord(self._local_id, "", name, now, os.getcwd(), logs=_own_output())
        if not self._launch.own_id:
            folder = JobFolder.of(job.job_id, "")
            if self._is_outermost:
                folder.write(records.FOUND, job._replace(interactive=True))
            return _Place(folder, "", 0)
        slurm = JobIdentity.of(env)
        cluster, requeues = slurm.cluster, slurm.requeues
        # The queue comes first, as a job inherits variables from an array task that submits it.
        row = queue.one_task(slurm.own_id, env)
        job_id = row["ArrayJobID"] if row else slurm.job_id
        task = row["ArrayTaskID"] if row else slurm.task
        folder = JobFolder.of(job_id, cluster)
        # A requeue resets the time of submission, so that alone does not show an id's reuse.
        if row and not requeues and (old := folder.job()) and old.name != row["Name"]:
            folder.drop_before(by_hand.from_queue(row, cluster).submitted_at - CLOCKS_DIFFER_S)
        if not folder.job():
            job = job._replace(job_id=job_id, cluster=cluster, name=slurm.name or job.name)
            job = by_hand.from_inside(row, cluster, env) if row else job
            snapshot = snapshot_paths.in_use(env)
            folder.write(records.FOUND, job._replace(snapshot=snapshot.folder if snapshot else ""))
        started_at = row["StartTime"] if row and row["BatchFlag"] != "0" else ""
        return _Place(folder, task, requeues, float(started_at) if started_at.isdecimal() else 0)


def launch_key(entry: Entry, env: Mapping[str, str]) -> str:
    """Tell a job's launches apart. One that is tried again, just as it was, replaces its record."""
    variables = sorted(each for each in env.items() if not _VARYING.fullmatch(each[0]))
    return f"{zlib.crc32(ascii((entry, os.path.realpath('.'), variables)).encode()):08x}"


def _harmless_values(entry: Entry, startup: Startup) -> dict[str, str]:
    """Return the arguments that are safe to record: short numbers and placeholders' values.

    Any other argument may be a secret. A placeholder's value names a folder, so it hardly is one.
    """
    named = placeholders.names_in(entry.arguments) if startup.placeholders else ()
    names = {name.lstrip("-").replace("-", "_") for name in named}
    return {
        key: value
        for key, value in placeholders.values_in(entry.arguments).items()
        if key.replace("-", "_") in names
        or (_NUMBER.fullmatch(value) and not re.search("(?i)pass|secret|key|token$|pin$", key))
    }


def _own_output() -> list[tuple[str, str]]:
    """Return the files to which this process's output has been sent."""
    paths = dict.fromkeys(os.path.realpath(f"/proc/self/fd/{number}") for number in (1, 2))
    return [("/", path.replace("%", "%%")) for path in paths if os.path.isfile(path)]
