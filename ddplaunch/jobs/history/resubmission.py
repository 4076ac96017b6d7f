"""Submit a recorded job, or some of its tasks, again."""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError, say
from ddplaunch.base.options import TASKS_VARIABLE
from ddplaunch.base.ranges import compress_numbers
from ddplaunch.base.state import make_folder, state_path
from ddplaunch.detect.entry import Entry
from ddplaunch.jobs.history import dependencies, drafts, records
from ddplaunch.jobs.history.by_hand import job_file_digest
from ddplaunch.jobs.history.job_index import JobIndex, first_submission
from ddplaunch.jobs.history.records import CodeRecord, JobFolder, JobRecord
from ddplaunch.jobs.history.submission import Draft, send, with_code
from ddplaunch.jobs.history.tasks import Task
from ddplaunch.jobs.jobfile import directives, job_text, project, snapshot, snapshot_files, units
from ddplaunch.jobs.jobfile.placeholders import FIRST_JOB_VARIABLE
from ddplaunch.jobs.jobfile.settings import Settings
from ddplaunch.jobs.jobfile.snapshot_paths import Snapshot
from ddplaunch.jobs.jobfile.submit import Submission
from ddplaunch.schedulers.slurm import queue

_STALE_S = 300  # more than Slurm's commands may take together
_ROOM_BYTES = 1 << 16
# These said when the first submission might start, or how its command was to behave.
_SPENT = ("hold", "begin", "deadline", "dependency", "verbose", *directives.COMMAND_ONLY)


def resubmit(
    word: str, only_failed: bool, new_code: bool, flags: Settings, env: Mapping[str, str]
) -> tuple[JobRecord, Submission]:
    with _one_at_a_time():
        index = JobIndex(env)
        named, tasks = index.find(word)
        tasks = [task for task in tasks if task.task or not tasks[1:]]
        chosen = _choose(named, index.latest_tries(tasks), only_failed, index)
        # Each try keeps the changes that were made for the one before.
        job = max((task.job for task in chosen), key=lambda job: job.submitted_at)
        try:
            os.chdir(job.folder)
        except OSError as error:
            raise LaunchError(
                f"job {job.job_id} was submitted in {job.folder}: {error.strerror}. "
                "Restore that folder, or submit a new job."
            ) from None
        env = {**index.env_for(job.cluster), "PWD": job.folder}
        text = _text_for(job, chosen, _job_file(job, new_code), flags, index)
        if not JobFolder.of(job.job_id, job.cluster).job():  # Only the queue knew of it.
            JobFolder.of(job.job_id, job.cluster).write(records.FOUND, job)
        job = job._replace(tasks=[task.task for task in chosen if task.task])
        again, sent = send(_with_its_code(job, text, new_code), env, chosen)
    dependencies.redirect_waiting(chosen, again.job_id, index)
    return again, sent


@contextlib.contextmanager
def _one_at_a_time() -> Iterator[None]:
    """Hold a lock that works on any file system. It also keeps room for the new records."""
    path = state_path("resubmitting")
    try:
        make_folder(state_path())
        while True:
            with ignoring(FileExistsError):
                lock = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
                break
            with ignoring(FileNotFoundError):
                if time.time() > os.stat(path).st_mtime + _STALE_S:
                    os.unlink(path)
            time.sleep(0.2)
    except OSError as error:
        raise _unrecordable(error) from None
    try:
        try:
            with open(lock, "wb") as file:
                file.write(os.urandom(_ROOM_BYTES))
            os.truncate(path, 0)
        except OSError as error:
            raise _unrecordable(error) from None
        yield
    finally:
        with ignoring(OSError):
            os.unlink(path)


def _unrecordable(error: OSError) -> LaunchError:
    return LaunchError(
        f"nothing was submitted: {state_path()} cannot note it ({error.strerror}), so a second "
        "call would start a second copy. Make room there, or let that folder be written."
    )


def _choose(
    job: JobRecord, latest: Sequence[Task], only_failed: bool, index: JobIndex
) -> list[Task]:
    if job.interactive:
        raise LaunchError(f"{job.job_id} was no batch job. Run its command again.")
    if silence := index.silent.get(job.cluster):
        raise LaunchError(f"cannot tell whether job {job.job_id} still runs: {silence}")
    unknown = [each.name for each in latest if each.state == "unknown"]
    if unknown and index.accounting_error:
        raise LaunchError(
            f"cannot tell how {project.name_some(unknown)} ended, as sacct gives no answer "
            f"({str(index.accounting_error).splitlines()[-1]}). Try again when it does."
        )
    if unknown:
        fate = f"left out. To run one again: `ddplaunch resubmit {unknown[0]}`"
        fate = fate if only_failed else "run again, as you have named them"
        say(
            f"warning: nothing says how these ended: {project.name_some(unknown)}. They are {fate}."
        )
    if not only_failed and (active := next((each for each in latest if each.active), None)):
        raise LaunchError(
            f"job {active.name} is still {active.state}, and two copies would overwrite each "
            f"other's results. Add --failed, or cancel it first: scancel {active.name}"
        )
    if not (chosen := [each for each in latest if each.has_failed or not only_failed]):
        raise LaunchError(
            f"nothing was submitted: no task of job {job.job_id} is known to have failed at its "
            "latest try. See `ddplaunch status`."
        )
    return chosen


def _job_file(job: JobRecord, may_be_edited: bool) -> str:
    if not (job.job_file and job.job_file_digest):
        raise LaunchError(
            f"the job file of job {job.job_id} is not recorded, as when sbatch was given --wrap, "
            "or the job never reached ddplaunch. Submit it again with "
            f"`ddplaunch sbatch --submit {job.job_file or 'FILE'}`."
        )
    try:
        with open(job.job_file, "rb") as file:
            text = file.read().decode(errors="surrogateescape")
    except OSError as error:
        raise LaunchError(
            f"cannot read the job file of job {job.job_id}, {job.job_file}: {error.strerror}. "
            "Restore it, or submit a new job."
        ) from None
    if job_file_digest(text) != job.job_file_digest and not may_be_edited:
        raise LaunchError(
            f"{job.job_file} has been edited since job {job.job_id} was submitted. "
            "Undo that, or add --new-code to submit it as it is now."
        )
    if job.heterogeneous and not re.search(r"(?m)^#SBATCH\s+(het|pack)job", text):
        raise LaunchError(
            f"the parts of job {job.job_id} came from sbatch's command line. Run that again."
        )
    return text


def _text_for(
    job: JobRecord, chosen: Sequence[Task], text: str, flags: Settings, index: JobIndex
) -> str:
    typed, arguments = _typed(job, text, index.env_for(job.cluster)) if job.by_hand else ({}, [])
    before = job_text.found_in(text) | typed
    kept = {name: value for name, value in typed.items() if name not in _SPENT}
    if chosen[0].task:
        numbers = compress_numbers(int(each.task) for each in chosen)
        if job.packed:
            text = re.sub(f"(?m)^export {TASKS_VARIABLE}=.*\n", "", text)
            text = job_text.with_first_lines(text, [f"export {TASKS_VARIABLE}={numbers}"])
            text = re.sub(r"( -m ddplaunch\b(?:.|\\\n)*?) --tasks=[\d,-]+", r"\1", text, count=1)
        else:
            kept["array"] = numbers + "".join(before.get("array", "").partition("%")[1:])
    if dependency := dependencies.renewed(before.get("dependency", ""), index):
        kept["dependency"] = dependency
    text = drafts.with_flags(job_text.with_options(text, {}, _SPENT), flags, job.name, kept)
    if job_text.is_shell(text) and f"export {FIRST_JOB_VARIABLE}=" not in text:
        first = first_submission(job).job_id
        text = job_text.with_first_lines(text, [f"export {FIRST_JOB_VARIABLE}={first}"])
    return drafts.with_arguments(text, arguments)


def _typed(job: JobRecord, text: str, env: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Return the options and the arguments that plain sbatch was given beside the job file."""
    words = (queue.submit_line(job.job_id, env) or "").split(" ")[1:]
    places = (
        (start, end)
        for end in range(1, len(words) + 1)
        for start in range(max(end - 8, 0), end)  # The path may hold spaces.
        if os.path.realpath(" ".join(words[start:end])) == os.path.realpath(job.job_file)
    )
    if place := next(places, None):
        options, arguments, rest = job_text.options_in(words[: place[0]]), words[place[1] :], ""
    else:
        shell = re.sub(r"'[^'\n]*'|(?<!\S)#.*", "", text)
        if re.search(r"\$\{?[1-9@*]", shell) and "set -- " not in shell:
            raise LaunchError(
                f"{job.job_file} reads arguments, which are not recorded. "
                f"Run `ddplaunch sbatch --submit {job.job_file}`, with its arguments."
            )
        options, arguments = _beyond(job, text), []
        rest = "; Slurm has no record of its command line, so any other option there is lost"
    shown = [
        directives.spell(k, v or True) for k, v in options.items() if k not in (*_SPENT, "array")
    ]
    gets = "this shell's variables"
    if shown or arguments:
        gets += ", and " + " ".join([*shown, *arguments])
    say(f"job {job.job_id} came from plain sbatch. The new one gets {gets}{rest}")
    return options, arguments


def _beyond(job: JobRecord, text: str) -> dict[str, str]:
    """Return what the job was seen to have, where its file does not ask for that."""
    asked = job_text.found_in(text)
    if job_file_digest(text) != job.job_file_digest:  # An edit since then beats what it had.
        return {k: v for k, v in job.request.items() if k not in asked}
    logs = dict(zip(("output", "error"), (pattern for _, pattern in job.logs), strict=False))
    if not all("%" in pattern for pattern in logs.values()):  # It would replace the old log.
        logs = {}

    def is_asked(name: str, value: str) -> bool:
        if name not in asked:
            rivals = directives.rivals_of({name}) | (
                {"ntasks", "gpus"} if name == "nodes" else set()
            )
            return not rivals.isdisjoint(asked) or value.startswith("slurm-%")
        with ignoring(ValueError):
            convert = {"time": units.duration, "mem": units.memory}.get(name, str)
            choices = asked[name].split(",") if name == "partition" else [asked[name]]
            return convert(value) in map(convert, choices) or (
                name == "nodes" and "-" in asked[name]
            )
        return False

    had = {**logs, **job.request, "job-name": job.name}
    return {name: value for name, value in had.items() if not is_asked(name, value)}


def _with_its_code(job: JobRecord, text: str, is_new: bool) -> Draft:
    """Draft the job with its old snapshot, a new one or none, and say which it is."""
    code = JobFolder.of(job.job_id, job.cluster).read(records.CODE, CodeRecord)
    again = job._replace(submitted_at=time.time(), resubmits=job.job_id, request={}, by_hand=False)
    if job.snapshot and not is_new:
        Snapshot(job.snapshot).require()
        changed = snapshot.changed_files(Snapshot(job.snapshot))
        since = f" Changed since: {project.name_some(changed)}." if changed else ""
        say(
            f"the new job runs the code as it was submitted for job {job.job_id}.{since} "
            "For today's code, add --new-code."
        )
        return Draft(text, again, code)
    entry = Entry("script", code.main) if code and code.main else drafts.ANY_SCRIPT
    folder = code.root if code and not code.main else job.folder
    taken = None
    if job.snapshot:
        old = Snapshot(job.snapshot)
        chosen = snapshot_files.choose(entry, folder, text, snapshot_files.DEFAULT_BYTES)
        if not (taken := snapshot.take(chosen, old.working_folder)):
            raise LaunchError("nothing was submitted. Submit a new job, with --no-snapshot.")
        # The job files of earlier releases name the script's copy.
        text = text.replace(f"{old.code}/", f"{chosen.root}/")
        text = text.replace(os.path.basename(old.folder), os.path.basename(taken.folder))
    changed = project.changed_files(code.root, code.files) if code else []
    since = f". Changed since job {job.job_id}: {project.name_some(changed)}." if changed else ""
    say(f"the new job runs the code as it is {'now' if taken else 'when the job starts'}{since}")
    again, new = with_code(again._replace(snapshot=taken.folder if taken else ""), entry, folder)
    return Draft(
        text,
        again,
        new._replace(python_before_setup=code.python_before_setup if code else ""),
        taken,
    )
