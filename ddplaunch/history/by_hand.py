"""Describe a job that ddplaunch did not submit, from what Slurm says of it."""

import contextlib
import os
import re
from collections.abc import Mapping

from ddplaunch.errors import LaunchError
from ddplaunch.history.records import JobRecord
from ddplaunch.jobfile import project
from ddplaunch.schedulers.slurm import commands
from ddplaunch.schedulers.slurm.queue import Row

_AS_SHOWN = {"Partition": "partition", "Account": "account", "QOS": "qos", "Feature": "constraint"}
_AS_SHOWN |= {"ReqNodes": "nodelist", "ExcNodes": "exclude", "Reservation": "reservation"}
_GPUS = {"cpus-per-tres": "cpus-per-gpu", "tres-per-job": "gpus", "tres-per-task": "gpus-per-task"}
_MEMORY = {"NODE": "mem", "CPU": "mem-per-cpu", "GPU": "mem-per-gpu"}


def from_queue(row: Row, cluster: str) -> JobRecord:
    is_batch = row["BatchFlag"] != "0"
    return JobRecord(
        job_id=row["ArrayJobID"],
        cluster=cluster,
        name=row["Name"],
        submitted_at=float(row["SubmitTime"]) if row["SubmitTime"].isdecimal() else 0.0,
        folder=row["WorkDir"],
        logs=[(row["WorkDir"], pattern) for pattern in _log_patterns(row)] if is_batch else [],
        interactive=not is_batch,
        by_hand=True,
        job_file=_job_file(row["Command"]) if is_batch else "",
    )


def from_inside(row: Row, cluster: str, env: Mapping[str, str]) -> JobRecord:
    """With what it takes to submit the job again."""
    job = from_queue(row, cluster)
    digest = ""
    with contextlib.suppress(LaunchError):
        if job.job_file:  # it may have been edited while the job waited
            text = commands.call(["scontrol", "write", "batch_script", row["JobID"], "-"], env)
            digest = job_file_digest(text)
    return job._replace(
        folder=env.get("SLURM_SUBMIT_DIR", job.folder),
        tasks=_array_tasks(env) if row["ArrayTaskID"] else [],
        job_file_digest=digest,
        heterogeneous=bool(row["HetJobOffset"]),
        request={} if row["HetJobOffset"] else _request(row, env),
    )


def job_file_digest(text: str) -> str:
    """The same with any line endings, since scontrol's output is read as text."""
    return project.digest(os.fsencode(re.sub("\r\n?", "\n", text).rstrip("\n")))


def _job_file(command: str) -> str:
    """Older releases of Slurm add the job file's arguments, with nothing to mark its end."""
    words = command.split(" ")
    starts = (" ".join(words[:count]) for count in range(len(words), 0, -1))
    return next(filter(os.path.isfile, starts), words[0])


def _log_patterns(row: Row) -> list[str]:
    """Older releases show the default log with the id filled in, and wrongly for an array."""
    defaults = (f"{row['WorkDir']}/slurm-{row['JobID']}.out", "")
    output = row["STDOUT"]
    if output in defaults:
        output = "slurm-%A_%a.out" if row["ArrayTaskID"] else "slurm-%j.out"
    return [output] if row["STDERR"] in (*defaults, output) else [output, row["STDERR"]]


def _array_tasks(env: Mapping[str, str]) -> list[str]:
    """Only a regular range can be told from the variables."""
    with contextlib.suppress(KeyError, ValueError):
        first, last, step, count = (
            int(env[f"SLURM_ARRAY_TASK_{name}"]) for name in ("MIN", "MAX", "STEP", "COUNT")
        )
        for tasks in (range(first, last + 1, step), sorted({first, last})):
            if len(tasks) == count:
                return list(map(str, tasks))
    return []


def _request(row: Row, env: Mapping[str, str]) -> dict[str, str]:
    def entries(field: str) -> list[str]:
        return [each.replace("=", ":") for each in re.findall(r"gres[:/]([^,]+)", row[field])]

    def count(field: str) -> int:
        return int(row[field]) if row[field].isdecimal() else 0

    request = {"job-name": row["Name"], "chdir": row["WorkDir"], "nodes": row["NumNodes"]}
    request |= {option: row[field] for field, option in _AS_SHOWN.items()}
    request |= dict(zip(("output", "error"), _log_patterns(row), strict=False))
    request["time"] = row["TimeLimit"] if row["TimeLimit"][:1].isdecimal() else ""
    request["gres"] = ",".join(entries("tres-per-node"))
    for field, option in _GPUS.items():
        request[option] = ",".join(each[4:] for each in entries(field) if each.startswith("gpu:"))
    if count("NTPerNode"):
        request["ntasks-per-node"] = row["NTPerNode"]
    elif request["gpus-per-task"] or ("SLURM_NTASKS" in env and count("NumTasks") > 1):
        request["ntasks"] = row["NumTasks"]
    if count("cpus-per-task") > 1 and not request["cpus-per-gpu"]:
        request["cpus-per-task"] = row["cpus-per-task"]
    # squeue does not say what its figure is per. Of two variables, one is another job's.
    memory = {name: env[v] for per, name in _MEMORY.items() if (v := f"SLURM_MEM_PER_{per}") in env}
    request |= memory if len(memory) == 1 else {}
    exclusive = {"NO": "", "USER": "user", "MCS": "mcs"}.get(row["OverSubscribe"])
    request = {option: value for option, value in request.items() if value}
    return request if exclusive is None else request | {"exclusive": exclusive}
