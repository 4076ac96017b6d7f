"""Submit a job file with its snapshot, and record the job."""

import concurrent.futures
import functools
import glob
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ddplaunch.base.debug import debug, ignoring
from ddplaunch.base.errors import LaunchError, say
from ddplaunch.base.state import state_path
from ddplaunch.base.threads import in_background
from ddplaunch.detect.entry import Entry
from ddplaunch.jobs.history import records
from ddplaunch.jobs.history.by_hand import job_file_digest
from ddplaunch.jobs.history.job_index import JobIndex
from ddplaunch.jobs.history.records import CodeRecord, JobFolder, JobRecord
from ddplaunch.jobs.history.tasks import Task
from ddplaunch.jobs.jobfile import project, snapshot, units
from ddplaunch.jobs.jobfile.snapshot_paths import Snapshot
from ddplaunch.jobs.jobfile.submit import Submission, submit
from ddplaunch.schedulers.slurm import queue
from ddplaunch.schedulers.slurm.commands import ControllerAway

_PATIENCE_S = 10
_GIT_S = 3  # A repository may hold a data set, or a whole home folder.
_CLOCKS_DIFFER_S = 5


class Draft(NamedTuple):
    """A job that is ready to be submitted."""

    text: str
    job: JobRecord
    code: CodeRecord | None
    new_snapshot: Snapshot | None = None

    def discard(self) -> None:
        if self.new_snapshot:
            snapshot.remove(self.new_snapshot)


def with_code(job: JobRecord, entry: Entry, working_folder: str) -> tuple[JobRecord, CodeRecord]:
    """Add the commit to a job's record, and describe its code so that a change is noticed."""
    main = project.main_file(entry, working_folder)
    root, watched = os.path.dirname(main) if main else working_folder, None
    try:
        root = project.root_of(entry, working_folder)
        job = job._replace(commit=project.commit_at(root), uncommitted=False)
        code = project.at(root, _GIT_S)
        job, watched = (
            job._replace(uncommitted=project.is_edited(code, _GIT_S)),
            project.code_files(code),
        )
    except LaunchError as error:
        debug(f"watching only the Python files in {root}: {error}")
    if job.snapshot:
        return job, CodeRecord(root, main=main or "")
    named = [path for _, path in project.named_files(entry.arguments, working_folder)]
    first = [os.path.relpath(path, root) for path in filter(None, [main, *named])]
    files = project.fingerprint(root, first + (watched or glob.glob("*.py", root_dir=root)))
    return job, CodeRecord(root, files, main or "")


def send(
    draft: Draft, env: Mapping[str, str], replaced: Sequence[Task] = ()
) -> tuple[JobRecord, Submission]:
    """Submit and record a job. `replaced` are the tasks whose next try it is."""
    try:
        sent = submit(draft.text, env)
    except LaunchError as refusal:
        if not isinstance(refusal, ControllerAway):  # Otherwise the job may be queued all the same.
            draft.discard()
        raise
    job, tasks = draft.job, units.array_tasks(sent.array)
    tasks = list(job.tasks) if job.packed else tasks
    cluster = sent.cluster or job.cluster
    with ignoring(LaunchError):
        cluster = cluster or queue.cluster_name(env)
    job = job._replace(
        job_id=sent.job_id,
        cluster=cluster or "slurm",
        name=sent.placeholders["x"],
        tasks=tasks,
        values={task: job.values[task] for task in tasks if task in job.values},
        logs=sent.logs,
        job_file=str(sent.kept_file or ""),
        job_file_digest=job_file_digest(draft.text),
    )
    try:
        error = in_background(lambda: _record(job, draft.code, replaced)).exception(_PATIENCE_S)
    except concurrent.futures.TimeoutError:
        error = TimeoutError(f"no answer in {_PATIENCE_S} s")
    if error:  # It is only a warning, since the job is queued by now.
        say(
            f"warning: job {job.job_id} is not recorded in {state_path()}: "
            f"{str(getattr(error, 'strerror', None) or error).rstrip('.')}. It runs all the same; "
            "for `ddplaunch status`, set XDG_STATE_HOME to a folder that you can write to."
        )
    if draft.new_snapshot:
        _tidy(draft.new_snapshot, env)
    return job, sent


def _record(job: JobRecord, code: CodeRecord | None, replaced: Sequence[Task]) -> None:
    folder = JobFolder.of(job.job_id, job.cluster)
    if job.snapshot:
        snapshot.note_user(Snapshot(job.snapshot), f"{job.job_id}@{job.cluster}", folder.path)
    for old_id in {task.job.job_id for task in replaced}:
        theirs = [task.task for task in replaced if task.job.job_id == old_id]
        again = records.ResubmissionRecord(job.job_id, theirs)
        JobFolder.of(old_id, job.cluster).write(records.RESUBMISSION + job.job_id, again)
    folder.drop_before(job.submitted_at - _CLOCKS_DIFFER_S)
    if code:
        folder.write(records.CODE, code)
    folder.write(records.SUBMITTED, job)


def _tidy(newest: Snapshot, env: Mapping[str, str]) -> None:
    index = functools.cache(lambda: JobIndex(env))  # Slurm is asked only if a snapshot may go.

    def may_yet_run(name: str) -> bool:
        job_id, _, cluster = name.partition("@")
        return index().may_yet_run(job_id, cluster)

    snapshot.remove_unused(newest.working_folder, may_yet_run)
