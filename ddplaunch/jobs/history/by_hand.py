"""Describe a job that ddplaunch did not submit, from what Slurm says of it."""

import os
import re
from collections.abc import Mapping

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError
from ddplaunch.jobs.history.records import JobRecord
from ddplaunch.jobs.jobfile import project
from ddplaunch.schedulers.slurm import commands
from ddplaunch.schedulers.slurm.env import JobIdentity, tasks_of_own_array
from ddplaunch.schedulers.slurm.queue import Row
from ddplaunch.schedulers.slurm.request import request_of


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
    """Describe the job that this process is in, with all that it takes to submit it again."""
    job = from_queue(row, cluster)
    digest = ""
    with ignoring(LaunchError):
        if job.job_file:  # The file may have been edited while the job waited.
            digest = job_file_digest(commands.batch_script(row["JobID"], env))
    return job._replace(
        folder=JobIdentity.of(env).submit_folder or job.folder,
        tasks=tasks_of_own_array(env) if row["ArrayTaskID"] else [],
        job_file_digest=digest,
        request=request_of(row["JobID"], env),
        heterogeneous=bool(row["HetJobOffset"]),
    )


def job_file_digest(text: str) -> str:
    """Return a job file's digest. It ignores line endings, as scontrol's are not kept."""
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
