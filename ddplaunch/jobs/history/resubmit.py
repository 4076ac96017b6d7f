"""Submit a recorded job again, or some of its tasks."""

import os
import re
import time
from collections.abc import Mapping, Sequence

from ddplaunch.base.errors import LaunchError, say
from ddplaunch.base.ranges import compress_numbers
from ddplaunch.jobs.history import records, submission
from ddplaunch.jobs.history.by_hand import from_queue, job_file_digest
from ddplaunch.jobs.history.job_index import JobIndex
from ddplaunch.jobs.history.records import JobFolder, JobRecord
from ddplaunch.jobs.history.tasks import Task
from ddplaunch.jobs.jobfile import project
from ddplaunch.jobs.jobfile.directives import found_in
from ddplaunch.jobs.jobfile.log_paths import Log
from ddplaunch.jobs.jobfile.snapshot_paths import Snapshot
from ddplaunch.jobs.jobfile.submit import Submission, submit
from ddplaunch.schedulers.slurm import queue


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
        again, watched = submission.with_commit(again, code.root)
        code = code._replace(files=project.fingerprint(code.root, [*code.files, *watched]))
    env = {**index.env_for(job.cluster), "PWD": job.folder}
    sent = submit(text, env, array, job.job_file if job.by_hand else "")
    # Slurm knows the name and the logs best, as it reads more spellings of them than we do.
    if job.by_hand and (row := queue.one_task(sent.job_id, env)):
        found = from_queue(row, job.cluster)
        logs = [Log(folder, pattern) for folder, pattern in found.logs]
        sent = sent._replace(logs=logs, placeholders=sent.placeholders | {"x": found.name})
    submission.record(again, code, sent, env, latest)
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
