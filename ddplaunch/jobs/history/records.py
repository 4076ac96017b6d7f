"""Read and write the files that record runs. docs/formats.md describes them.

A job has a folder, and no file in it is changed in place, so hosts need no lock between them.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, get_args, get_origin

from ddplaunch.base.debug import ignoring
from ddplaunch.base.state import make_folder, state_path, write_file
from ddplaunch.schedulers.slurm.env import is_federated

VERSION = 1
_MAX_BYTES = 64 << 20
_LAST_SECOND = 1e10  # in the year 2286
CLOCKS_DIFFER_S = 600  # more than Slurm's own authentication allows
MAX_JOBS, MAX_OTHER_RUNS, MAX_LAUNCHES = 1000, 100, 200


class JobRecord(NamedTuple):
    """This holds what a job's tasks share. A run outside Slurm is a job with no cluster."""

    job_id: str = ""
    cluster: str = ""
    name: str = ""
    submitted_at: float = 0.0
    folder: str = ""  # where it was submitted
    tasks: Sequence[str] = []  # of an array, as far as they are known
    values: Mapping[str, Mapping[str, str]] = {}  # the swept ones, by task
    logs: Sequence[tuple[str, str]] = []  # each a working folder, and a pattern
    interactive: bool = False  # from salloc or srun, and no job file
    by_hand: bool = False  # submitted with plain sbatch
    heterogeneous: bool = False
    job_file: str = ""  # not its text, which may hold secrets
    job_file_digest: str = ""
    request: Mapping[str, str] = {}  # what a job from plain sbatch got, as sbatch's options
    commit: str = ""
    uncommitted: bool = False
    snapshot: str = ""
    resubmits: str = ""
    packed: bool = False  # Its tasks share one job of Slurm's.
    call: str = ""  # the folder of the function that it runs, and of its results
    waits_for: Sequence[str] = []


class CodeRecord(NamedTuple):
    """This describes the code at submission, so that a later change to it is noticed."""

    root: str = ""
    files: Mapping[str, tuple[int, int, str]] = {}
    main: str = ""  # the script's path
    python_before_setup: str = ""  # the one on PATH, if the job has a setup and names no Python


class LaunchRecord(NamedTuple):
    """This describes one ddplaunch command in one start of one task."""

    task: str = ""
    requeues: int = 0
    own_id: str = ""
    host: str = ""
    pid: int = 0
    values: Mapping[str, str] = {}
    started_at: float = 0.0
    ended_at: float = 0.0  # 0 until it has ended
    status: int = 0
    restarts: int = 0
    requeued: bool = False
    stopped: bool = False  # from outside
    report: str = ""  # its last line
    key: str = ""  # the end of the names of its files
    job_started_at: float = 0.0  # this time, if Slurm has said
    log: str = ""  # of a packed sweep's task
    rank: int = -1  # the first that failed
    trace: str = ""


class PackRecord(NamedTuple):
    """This lists the tasks of a packed sweep, as its launch has found them."""

    values: Mapping[str, Mapping[str, str]] = {}


class RestartsRecord(NamedTuple):
    """The lead counts restarts here, as another process may write the launch's own record."""

    restarts: int = 0


class EndsRecord(NamedTuple):
    """This keeps what Slurm said of tasks that have ended, for when it has forgotten them."""

    tasks: Mapping[str, Mapping[str, Any]] = {}


class ResubmissionRecord(NamedTuple):
    job_id: str = ""
    tasks: Sequence[str] = []


Record = TypeVar("Record", bound=NamedTuple)
SUBMITTED, FOUND, CODE, ENDS, PACK = "job", "job-as-found", "code", "ends", "pack-"
LAUNCH, RESTARTS, USAGE, RESUBMISSION = "launch-", "restarts-", "usage-", "resubmission-"


def from_fields(kind: type[Record], fields: Mapping[str, Any]) -> Record:
    """Build a record, skipping unknown fields. Raise TypeError for one of the wrong type."""
    kinds = kind.__annotations__
    known = {name: _built(fields[name], kinds[name]) for name in kind._fields if name in fields}
    tasks = [
        known.get("task", ""),
        *known.get("tasks", ()),
        *(known.get("values", ()) if kind is PackRecord else ()),
    ]
    if not all(re.fullmatch("[0-9]{0,10}", task) for task in tasks):
        raise TypeError(f"this {kind.__name__} names no task")
    return kind._make((kind._field_defaults | known).values())


def _built(value: Any, kind: Any) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Mapping and isinstance(value, dict):
        return {key: _built(each, parts[1]) for key, each in value.items()}
    if origin is Sequence and isinstance(value, list):
        return [_built(each, parts[0]) for each in value]
    if (origin is tuple or hasattr(kind, "_fields")) and isinstance(value, list):
        items = map(_built, value, parts or kind.__annotations__.values())
        if len(value) == len(parts or kind._fields):
            return tuple(items) if parts else kind._make(items)
    elif kind in (int, float) and isinstance(value, int | kind):
        if abs(value) < (_LAST_SECOND if kind is float else 1 << 62):
            return value
    elif kind is Any or (kind in (str, bool) and isinstance(value, kind)):
        return value
    raise TypeError(f"this is no {kind}")


class JobFolder(NamedTuple):
    path: str

    @classmethod
    def of(cls, job_id: str, cluster: str) -> "JobFolder":
        return cls(state_path("runs", re.sub(r"[^\w.@-]", "_", f"{job_id}@{cluster}")))

    @classmethod
    def all_of(cls, job: JobRecord) -> list["JobFolder"]:
        """Return the job's folder, and in a federation that of the cluster which ran it."""
        if not is_federated(job.job_id):
            return [cls.of(job.job_id, job.cluster)]
        return [each for each in job_folders() if f"/{job.job_id}@" in each.path]

    def write(self, name: str, record: NamedTuple) -> None:
        is_new = make_folder(self.path)
        text = json.dumps({"version": VERSION, **record._asdict()}, separators=(",", ":"))
        write_file(f"{self.path}/{name}.json", text + "\n")
        if is_new:
            _drop_oldest(in_slurm=not self.path.endswith("@"))

    def read(self, name: str, kind: type[Record]) -> Record | None:
        """Return a record, or None if it is missing, damaged or of another version."""
        with ignoring(OSError, ValueError, LookupError, TypeError, RecursionError):
            with open(f"{self.path}/{name}.json", "rb") as file:
                fields = json.loads(file.read()) if os.path.getsize(file.name) < _MAX_BYTES else {}
            if fields["version"] == VERSION:
                return from_fields(kind, fields)
        return None

    def job(self) -> JobRecord | None:
        job = self.read(SUBMITTED, JobRecord) or self.read(FOUND, JobRecord)
        return job if job and re.fullmatch(r"[\w-]+", job.job_id, re.ASCII) else None

    def names(self) -> list[str]:
        return [name.removesuffix(".json") for name in _entries(self.path)]

    def drop_before(self, moment: float) -> None:
        """Delete the folder if it has a record older than `moment`, as Slurm reuses job ids."""
        for name in self.names():
            launch = self.read(name, LaunchRecord) if name.startswith(LAUNCH) else None
            job = self.read(name, JobRecord) if name in (SUBMITTED, FOUND) else None
            if (launch and launch.started_at < moment) or (job and job.submitted_at < moment):
                shutil.rmtree(self.path, ignore_errors=True)
                return

    def bound_launches(self, task: str) -> None:
        names = [name for name in self.names() if name.startswith(f"{LAUNCH}{task}-")]
        for path in _oldest([f"{self.path}/{name}.json" for name in names], MAX_LAUNCHES):
            for kind in (LAUNCH, RESTARTS, USAGE):
                with ignoring(OSError):
                    os.unlink(path.replace(f"/{LAUNCH}{task}-", f"/{kind}{task}-"))


def _entries(folder: str) -> list[str]:
    with ignoring(OSError):
        return [name for name in os.listdir(folder) if not name.startswith(".")]
    return []


def _oldest(paths: list[str], kept: int) -> list[str]:
    def changed_at(path: str) -> float:
        with ignoring(OSError):  # Another host may be tidying too.
            return os.stat(path).st_mtime
        return 0

    return sorted(paths, key=changed_at)[:-kept] if len(paths) > kept else []


def _drop_oldest(in_slurm: bool) -> None:
    """Delete the oldest folders. Slurm jobs count apart, so that local runs push none out."""
    paths = [each.path for each in job_folders() if each.path.endswith("@") != in_slurm]
    for path in _oldest(paths, MAX_JOBS if in_slurm else MAX_OTHER_RUNS):
        shutil.rmtree(path, ignore_errors=True)


def job_folders() -> Iterator[JobFolder]:
    top = state_path("runs")
    return (JobFolder(f"{top}/{name}") for name in _entries(top) if "@" in name)
