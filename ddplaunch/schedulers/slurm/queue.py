"""Ask squeue and sacct about many jobs, in one call each."""

import os
import pwd
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError
from ddplaunch.base.ranges import expand_hosts
from ddplaunch.schedulers.slurm import commands

ENDED = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "TIMEOUT",
}  # fmt: skip
# A job's name and paths may hold any printable character, and a line break.
_FIELD_END, _ROW_END = "\x1f", "\x1e"
_NOTHING = ("N/A", "n/a", "(null)", "None")
_FIELDS = """
    JobID ArrayJobID ArrayTaskID HetJobOffset State exit_code TimeUsed RestartCnt Reason
    BatchHost NodeList BatchFlag SubmitTime StartTime Dependency Name Command WorkDir STDOUT STDERR
""".split()

Row = dict[str, str]  # by squeue's names for its fields; empty where it has no value


class TaskState(NamedTuple):
    state: str = ""
    status: int = 0
    elapsed_s: int = 0  # since its last start
    requeues: int = 0
    own_id: str = ""  # what %j stands for
    host: str = ""
    reason: str = ""
    nodes: str = ""


def exit_status(exit_code: str, state: str) -> int:
    """Convert `CODE:SIGNAL`, or the wait status of squeue before 23.02, to a shell's status."""
    code, colon, after = exit_code.partition(":")
    status, signal = (int(code), int(after)) if colon else (int(code) >> 8 & 255, int(code) & 127)
    if 0 < signal < 65:  # Slurm marks a job that ran out of memory as "signal" 125.
        return 128 + signal
    return status or (0 if state == "COMPLETED" else 1)


def _plain(env: Mapping[str, str]) -> dict[str, str]:
    """Drop the user's defaults for squeue and sacct, which would filter or reformat answers."""
    kept = {k: v for k, v in env.items() if not k.startswith(("SQUEUE_", "SACCT_"))}
    return kept | {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}


def _squeue(choice: str, env: Mapping[str, str]) -> list[Row]:
    layout = ",".join(f"{field}:{_FIELD_END}" for field in _FIELDS) + _ROW_END
    command = ["squeue", "--noheader", "--all", "--states=all", "--federation", choice, "--array"]
    command.append(f"--Format={layout}")
    output = re.sub(r"\ACLUSTER: .*\n", "", commands.call(command, _plain(env)))
    lines = (line.split(_FIELD_END)[:-1] for line in output.split(f"{_ROW_END}\n"))
    rows = (dict(zip(_FIELDS, line, strict=True)) for line in lines if len(line) == len(_FIELDS))
    # The first part of a heterogeneous job stands for all of them. A federation's job is REVOKED
    # on each cluster that does not run it.
    return [
        {field: "" if text in _NOTHING else text for field, text in row.items()}
        for row in rows
        if row["HetJobOffset"] in ("0", *_NOTHING)
        and row["JobID"].isdecimal()
        and row["State"] != "REVOKED"
    ]


def my_tasks(env: Mapping[str, str]) -> list[Row]:
    """Return a row for each of the user's tasks. One that has ended stays for MinJobAge."""
    return _squeue("--me", env)


def one_task(own_id: str, env: Mapping[str, str]) -> Row | None:
    """Return the row of the job or task with this id, or None if Slurm does not give one."""
    with ignoring(LaunchError):
        rows = _squeue(f"--jobs={own_id}", env)
        return next((row for row in rows if row["JobID"] == own_id), None)
    return None


def state_of(row: Row) -> TaskState:
    return TaskState(
        state=row["State"],
        status=exit_status(row["exit_code"] or "0", row["State"]),
        elapsed_s=clock_seconds(row["TimeUsed"]),
        requeues=int(row["RestartCnt"] or 0),
        own_id=row["JobID"],
        host=row["BatchHost"],
        reason=row["Reason"],
        nodes=row["NodeList"],
    )


def clock_seconds(clock: str) -> int:
    parts = reversed(re.findall("[0-9]+", clock))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


class Accounted(NamedTuple):
    job_id: str
    tasks: str  # as in `3` or `[0-7%2]`
    name: str
    submitted_at: float
    state: TaskState


def _sacct(job_ids: Iterable[str], fields: str, env: Mapping[str, str]) -> list[list[str]] | None:
    """Return the rows of the user's own jobs, or None at a site with no accounting."""
    command = ["sacct", "-nPX", "--federation", f"--user={os.getuid()}", f"--format={fields}"]
    command += [f"--delimiter={_FIELD_END}", f"--jobs={','.join(job_ids)}"]
    try:
        lines = commands.call(command, _plain(env)).split("\n")
    except LaunchError as error:
        if re.search("storage is disabled|not on PATH|not running a supported", str(error)):
            return None
        raise
    return [row for line in lines if len(row := line.split(_FIELD_END)) == fields.count(",") + 1]


def accounted(job_ids: Iterable[str], env: Mapping[str, str]) -> list[Accounted]:
    """Ask sacct how jobs have ended. Raise if there is accounting, but it gives no answer."""
    fields, found = "JobID,JobIDRaw,State,ExitCode,Elapsed,NodeList,Submit,JobName", []
    for whole, own_id, words, code, clock, nodes, at, name in _sacct(job_ids, fields, env) or ():
        match, state = re.fullmatch(r"(\d+)(?:\+0)?(?:_(.+))?", whole), words.partition(" ")[0]
        if match and state in ENDED:  # Other rows are from before a resize, or lag behind.
            known = TaskState(state, exit_status(code, state), clock_seconds(clock), own_id=own_id)
            with ignoring(ValueError):  # A job that never ran has "None assigned".
                known = known._replace(host=expand_hosts(nodes)[0], nodes=nodes)
            submitted_at = float(at) if at.isdecimal() else 0
            found.append(Accounted(match[1], match[2] or "", name, submitted_at, known))
    return found


def submit_line(job_id: str, env: Mapping[str, str]) -> str | None:
    """Return the command that submitted a job, with no quotes; or None if that is not recorded."""
    with ignoring(LaunchError):
        return next((line for (line,) in _sacct([job_id], "SubmitLine", env) or () if line), None)
    return None


def set_dependency(job: str, dependency: str, env: Mapping[str, str]) -> None:
    commands.call(["scontrol", "update", f"JobId={job}", f"Dependency={dependency}"], env)


def cancel(job: str, env: Mapping[str, str]) -> None:
    commands.call(["scancel", job], env)


def user_name() -> str:
    """Return what %u stands for, which no variable changes."""
    with ignoring(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name
    return "nobody"


def cluster_name(env: Mapping[str, str]) -> str:
    found = re.search(r"(?m)^ClusterName\s*= (\S+)", commands.show("config", "", env))
    return found[1] if found else "slurm"
