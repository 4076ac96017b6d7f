"""Describe a job that is being submitted, and record it."""

import concurrent.futures
import glob
import os
import shutil
import time
from collections.abc import Mapping, Sequence

from ddplaunch.base.debug import debug
from ddplaunch.base.errors import LaunchError, say
from ddplaunch.base.state import state_path
from ddplaunch.base.threads import in_background
from ddplaunch.jobs.history import records
from ddplaunch.jobs.history.by_hand import job_file_digest
from ddplaunch.jobs.history.records import CodeRecord, JobFolder, JobRecord
from ddplaunch.jobs.history.tasks import Task
from ddplaunch.jobs.jobfile import project, sweep, units
from ddplaunch.jobs.jobfile.job import Job
from ddplaunch.jobs.jobfile.snapshot_paths import Snapshot
from ddplaunch.jobs.jobfile.submit import Submission
from ddplaunch.schedulers.slurm import queue

_PATIENCE_S = 10
_GIT_S = 3  # A repository may hold a data set, or a whole home folder.
_CLOCKS_DIFFER_S = 5


def describe(job: Job, text: str, snapshot: Snapshot | None) -> tuple[JobRecord, CodeRecord]:
    """Describe a job and its code. Call this before submitting, as the job may start at once."""
    values = {
        str(task): {sweep.bare_key(key): value for key, value in combination.items()}
        for task, combination in enumerate(job.sweep)
    }
    record = JobRecord(
        submitted_at=time.time(),
        folder=os.getcwd(),
        values=values,
        job_file_digest=job_file_digest(text),
        snapshot=snapshot.folder if snapshot else "",
    )
    main = project.main_file(job.entry, job.working_folder)
    try:
        root = project.root_of(job.entry, job.working_folder)
    except LaunchError as error:
        debug(f"found no repository: {error}")
        root = os.path.dirname(main) if main else job.working_folder
    record, watched = with_commit(record, root)
    named = [path for _, path in project.named_files(job.all_arguments, job.working_folder)]
    watched = [os.path.relpath(path, root) for path in filter(None, [main, *named])] + watched
    files = {} if snapshot else project.fingerprint(root, watched)
    python = (shutil.which("python") or "none") if job.setup and not job.python else ""
    return record, CodeRecord(root, files, python)


def with_commit(job: JobRecord, root: str) -> tuple[JobRecord, list[str]]:
    """Add the commit to a job's record, and list the files whose change is a change of code."""
    job = job._replace(commit=project.commit_at(root), uncommitted=False)
    try:
        code = project.at(root, _GIT_S)
        return job._replace(uncommitted=project.is_edited(code, _GIT_S)), project.code_files(code)
    except LaunchError as error:
        debug(f"watching only the Python files in {root}: {error}")
        return job, glob.glob("*.py", root_dir=root)


def record(
    job: JobRecord,
    code: CodeRecord | None,
    sent: Submission,
    env: Mapping[str, str],
    replaced: Sequence[Task] = (),
) -> None:
    """Record a submitted job. An error is only a warning, since the job is queued by now."""
    tasks = list(map(str, units.array_tasks(sent.directives.get("array", ""))))
    job = job._replace(
        job_id=sent.job_id,
        name=sent.placeholders["x"],
        tasks=tasks,
        values={task: job.values[task] for task in tasks if task in job.values},
        logs=sent.logs,
        job_file=job.job_file if job.by_hand else str(sent.kept_file or ""),
    )

    def write() -> None:
        cluster = sent.cluster or job.cluster or queue.cluster_name(env)
        folder = JobFolder.of(job.job_id, cluster)
        folder.drop_before(job.submitted_at - _CLOCKS_DIFFER_S)
        if code:
            folder.write(records.CODE, code)
        folder.write(records.SUBMITTED, job._replace(cluster=cluster))
        for old_id in {task.job.job_id for task in replaced}:
            theirs = [task.task for task in replaced if task.job.job_id == old_id]
            again = records.ResubmissionRecord(job.job_id, theirs)
            JobFolder.of(old_id, cluster).write(records.RESUBMISSION + job.job_id, again)

    try:
        error = in_background(write).exception(_PATIENCE_S)
    except concurrent.futures.TimeoutError:
        error = TimeoutError(f"no answer in {_PATIENCE_S} s")
    if error:
        say(
            f"warning: job {job.job_id} is not recorded in {state_path()}: "
            f"{str(getattr(error, 'strerror', None) or error).rstrip('.')}. It runs all the same; "
            "for `ddplaunch status`, set XDG_STATE_HOME to a folder that you can write to."
        )
