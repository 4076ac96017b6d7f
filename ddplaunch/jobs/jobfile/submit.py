"""Hand a job file to sbatch."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError, say
from ddplaunch.base.options import TASKS_VARIABLE
from ddplaunch.jobs.jobfile.directives import rivals_of
from ddplaunch.jobs.jobfile.job_text import found_in
from ddplaunch.jobs.jobfile.log_paths import Log, file_stem, logs_of
from ddplaunch.jobs.jobfile.placeholders import FIRST_JOB_VARIABLE
from ddplaunch.jobs.jobfile.snapshot_paths import without_snapshot
from ddplaunch.schedulers.slurm import commands, queue
from ddplaunch.schedulers.slurm.env import env_for_sbatch
from ddplaunch.schedulers.torchrun import without_rank_variables


class Submission(NamedTuple):
    job_id: str
    logs: list[Log]
    placeholders: dict[str, str]  # those that all of the job's tasks share
    cluster: str = ""  # empty for the local one
    kept_file: Path | None = None
    array: str = ""


def check(text: str, env: Mapping[str, str]) -> None:
    """Ask Slurm whether it would accept a job file, and raise its refusal."""
    commands.call(["sbatch", "--test-only"], _sbatch_env(found_in(text), env), text)


def submit(text: str, env: Mapping[str, str]) -> Submission:
    directives = found_in(text)
    logs = logs_of(directives)
    known = {"u": queue.user_name(), "x": directives.get("job-name", "sbatch")}
    with contextlib.ExitStack() as stack:
        for log in logs:
            stack.enter_context(_log_folder(log, known))
        answer = commands.call(["sbatch", "--parsable"], _sbatch_env(directives, env), text)
    # A site's wrapper may print more, before the id.
    job_id, _, cluster = answer.strip().rpartition("\n")[2].partition(";")
    if not job_id.isdecimal():
        raise LaunchError(f"sbatch gave no job id, but {answer!r}. Look for the job with squeue.")
    known |= dict.fromkeys("A" if "array" in directives else "AJj", job_id)
    kept_file = _keep(text, logs[0], known)
    return Submission(job_id, logs, known, cluster, kept_file, directives.get("array", ""))


def _sbatch_env(directives: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
    """Return sbatch's environment, without the variables that would beat a line of the file."""
    # The others would put a log, or tasks, where we do not look for them.
    names = {"wait", "array", "error", "output", "job-name", *directives} | rivals_of(
        directives.keys()
    )
    env = {
        name: value
        for name, value in env.items()
        if name not in (FIRST_JOB_VARIABLE, TASKS_VARIABLE)
    }
    return env_for_sbatch(names, without_snapshot(without_rank_variables(env)))


@contextlib.contextmanager
def _log_folder(log: Log, known: Mapping[str, str]) -> Iterator[None]:
    """Make the folder before the job can start, and take it back if the job is refused."""
    folder = Path(log.fixed_folder(known))
    missing = [path for path in (folder, *folder.parents) if not os.path.exists(path)]
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LaunchError(
                f"cannot make the log folder {folder}: {error.strerror}. "
                "Choose another with --output."
            ) from None
        if not os.access(folder, os.W_OK) and log.pattern != os.devnull:
            raise LaunchError(f"cannot write a log in {folder}. Choose a folder with --output.")
        yield
    except LaunchError:
        for path in missing:
            with ignoring(OSError):
                path.rmdir()
        raise
    if folder != Path(log.path(known)).parent:
        say(f"warning: the folder of {log.pattern} is left to Slurm, which makes it from 23.02.")


def _keep(text: str, log: Log, known: Mapping[str, str]) -> Path | None:
    folder = log.working_folder if log.pattern == os.devnull else log.fixed_folder(known)
    path = Path(folder, f"{file_stem(known['x'])}-{known['A']}.sbatch")
    try:
        path.write_bytes(text.encode(errors="surrogateescape"))
    except OSError as error:
        # The job is queued by now, and the user still needs its id.
        say(f"warning: could not keep the job file as {path}: {error.strerror}.")
        return None
    return path
