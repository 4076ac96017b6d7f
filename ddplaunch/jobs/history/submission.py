"""Record a job that is being submitted, and submit a recorded job or some of its tasks again."""

import concurrent.futures
import glob
import os
import re
import shutil
import time
from collections.abc import Mapping, Sequence

from ddplaunch.base.debug import debug
from ddplaunch.base.errors import LaunchError, say
from ddplaunch.base.ranges import compress_numbers
from ddplaunch.base.state import state_path
from ddplaunch.base.threads import in_background
from ddplaunch.jobs.history import records
from ddplaunch.jobs.history.by_hand import from_queue, job_file_digest
from ddplaunch.jobs.history.job_index import JobIndex, Task
from ddplaunch.jobs.history.records import CodeRecord, JobFolder, JobRecord
from ddplaunch.jobs.jobfile import project, sweep, units
from ddplaunch.jobs.jobfile.directives import found_in
from ddplaunch.jobs.jobfile.job import Job
from ddplaunch.jobs.jobfile.log_paths import Log
from ddplaunch.jobs.jobfile.snapshot_paths import Snapshot
from ddplaunch.jobs.jobfile.submit import Submission, submit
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
    tasks = units.array_tasks(sent.array)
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


def resubmit(word: str, only_failed: bool, env: Mapping[str, str]) -> Submission | None:
    """Submit the job again, and return None if no task is left to submit."""
    index = JobIndex(env)
    job, tasks = index.find(word)
    if job.interactive:
        raise LaunchError(f"{job.job_id} was no batch job. Run its command again.")
    if silence := index.silent.get(job.cluster):
        raise LaunchError(f"cannot tell whether job {job.job_id} still runs: {silence}")
    latest = _latest_tries(tasks, index)
    if only_failed:
        latest = [each for each in latest if not each.active and each.state != "completed"]
    elif active := next((each for each in latest if each.active), None):
        raise LaunchError(
            f"job {active.name} is still {active.state}, and two copies would overwrite each "
            f"other's results. Add --failed, or cancel it first: scancel {active.name}"
        )
    if not latest:
        return None

    numbers = compress_numbers(int(each.task) for each in latest if each.task)
    text = _job_file(job, numbers)
    if job.snapshot:
        Snapshot(job.snapshot).require()
    try:
        os.chdir(job.folder)
    except OSError as error:
        raise LaunchError(
            f"job {job.job_id} was submitted in {job.folder}: {error.strerror}. "
            "Restore that folder, or submit a new job."
        ) from None
    _, percent, at_once = found_in(text).get("array", "").partition("%")
    array = f"{numbers}{percent}{at_once}" if numbers else ""
    again = job._replace(submitted_at=time.time(), resubmits=job.job_id, request={})
    code = JobFolder.of(job.job_id, job.cluster).read(records.CODE, records.CodeRecord)
    _warn_of_differences(job, code)
    if code and not job.snapshot:
        again, watched = with_commit(again, code.root)
        code = code._replace(files=project.fingerprint(code.root, [*code.files, *watched]))
    env = {**index.env_for(job.cluster), "PWD": job.folder}
    sent = submit(text, env, array, job.job_file if job.by_hand else "")
    # Slurm knows the name and the logs best, as it reads more spellings of them than we do.
    if job.by_hand and (row := queue.one_task(sent.job_id, env)):
        found = from_queue(row, job.cluster)
        logs = [Log(folder, pattern) for folder, pattern in found.logs]
        sent = sent._replace(logs=logs, placeholders=sent.placeholders | {"x": found.name})
    record(again, code, sent, env, latest)
    return sent


def _latest_tries(tasks: Sequence[Task], index: JobIndex) -> list[Task]:
    """Replace each task that has been resubmitted with its latest resubmission."""
    later: dict[str, Task] = {}
    found, seen = tasks, {"", tasks[0].job.job_id}
    while ids := {task.resubmitted_as.partition("_")[0] for task in found} - seen:
        seen |= ids
        jobs = (JobFolder.of(job_id, tasks[0].job.cluster).job() for job_id in ids)
        found = index.tasks(list(filter(None, jobs)))
        later |= {task.name: task for task in found}
    latest = []
    for task in tasks:
        while task.resubmitted_as in later:
            task = later.pop(task.resubmitted_as)
        latest.append(task)
    return latest


def _job_file(job: JobRecord, numbers: str) -> str:
    """Return the text of the job's file, unless submitting it would not repeat the job."""
    array = f"--array={numbers} " if numbers else ""
    by_hand = f"`sbatch {array}{job.job_file or 'FILE'}`"
    if not (job.job_file and job.job_file_digest):
        raise LaunchError(
            f"the job file of job {job.job_id} is not recorded, as when sbatch was given --wrap, "
            f"or the job never reached ddplaunch. Submit it again with {by_hand}."
        )
    try:
        with open(job.job_file, "rb") as file:
            text = file.read().decode(errors="surrogateescape")
    except OSError as error:
        raise LaunchError(
            f"cannot read the job file of job {job.job_id}, {job.job_file}: {error.strerror}. "
            "Restore it, or submit a new job."
        ) from None
    if job_file_digest(text) != job.job_file_digest:
        raise LaunchError(
            f"{job.job_file} has been edited since job {job.job_id} was submitted. "
            f"Undo that, or submit it as it is now with {by_hand}."
        )
    if job.heterogeneous and not re.search(r"(?m)^#SBATCH\s+(het|pack)job", text):
        raise LaunchError(
            f"the parts of job {job.job_id} came from sbatch's command line, which is not "
            "recorded. Run that command again."
        )
    shell = re.sub(r"'[^'\n]*'|(?<!\S)#.*", "", text)
    if job.by_hand and re.search(r"\$\{?[1-9@*]", shell) and "set -- " not in shell:
        raise LaunchError(
            f"{job.job_file} reads arguments, which are not recorded. "
            f"Submit it again with {by_hand}, and its arguments."
        )
    return text


def _warn_of_differences(job: JobRecord, code: records.CodeRecord | None) -> None:
    if job.by_hand:
        todays_code = "" if job.snapshot else " and the code as it is now"
        say(
            f"warning: job {job.job_id} came from plain sbatch, so the new one gets this shell's "
            f"variables{todays_code}. Options typed on sbatch's command line are not kept, except "
            "the array's tasks. To keep one, write it in the job file as a #SBATCH line."
        )
    if job.request:
        options = " ".join(f"--{name}={value}".rstrip("=") for name, value in job.request.items())
        say(f"warning: job {job.job_id} ran with {options}. Only its file counts this time.")
    if code and (changed := project.changed_files(code.root, code.files)):
        say(
            f"warning: job {job.job_id} has no snapshot, so the new job runs the code as it is "
            f"now. Changed since: {project.name_some(changed)}."
        )
