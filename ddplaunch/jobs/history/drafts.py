"""Make a job ready for submission, from its settings or from a file that was written by hand."""

import os
import re
import shutil
import time
from collections.abc import Mapping

from ddplaunch.base.errors import UsageError, say
from ddplaunch.detect.entry import Entry
from ddplaunch.jobs.history.records import JobRecord
from ddplaunch.jobs.history.submission import Draft, with_code
from ddplaunch.jobs.jobfile import directives, job_text, snapshot, snapshot_files, sweep
from ddplaunch.jobs.jobfile.job import build, is_job_file
from ddplaunch.jobs.jobfile.render import quote, render, snapshot_exports
from ddplaunch.jobs.jobfile.settings import Settings, combine, read_files
from ddplaunch.jobs.jobfile.snapshot_paths import Snapshot
from ddplaunch.jobs.jobfile.source import Node

ANY_SCRIPT = Entry("program", "sh")  # for a job whose script we do not know


def _record(taken: Snapshot | None) -> JobRecord:
    """The time is taken before the submission, as the job may start at once."""
    return JobRecord(
        submitted_at=time.time(), folder=os.getcwd(), snapshot=taken.folder if taken else ""
    )


def from_layers(
    flags: Node, config: str | None, is_sent: bool, is_checked: bool, env: Mapping[str, str]
) -> Draft:
    """Draft the job that the flags describe, above the site's file and the `config` file."""
    own = combine([flags])
    script = own.whole["script"].path("script") if "script" in own.whole else ""
    if (is_sent or is_checked) and is_job_file(script) and "no-python" not in own.launch:
        return _from_file(own)
    return _from_settings(combine([*read_files(config, env), flags]), is_sent)


def _from_settings(settings: Settings, is_sent: bool) -> Draft:
    limit = snapshot_files.limit_bytes(settings.whole.get("snapshot"), by_default=is_sent)
    job, taken = build(settings), None
    text, entry = render(job), job.entry._replace(arguments=job.all_arguments)
    if limit:
        shell = f"{job.setup}\n{' '.join(entry.arguments) if entry.kind == 'program' else ''}"
        chosen = snapshot_files.choose(entry, job.working_folder, shell, limit)
        taken = snapshot.take(chosen, job.working_folder)
    if taken and taken.folder.rpartition("/")[2] not in (
        text := render(job._replace(snapshot=taken))
    ):
        text = _with_snapshot(text, taken)  # The user's template leaves out `exports`.
    if not is_sent:
        return Draft(text, _record(taken), None, taken)
    record = _record(taken)._replace(
        values=sweep.values_of(job.sweep), tasks=job.packed, packed=bool(job.packed)
    )
    record, code = with_code(record, entry, job.working_folder)
    python = (shutil.which("python") or "none") if job.setup and not job.python else ""
    return Draft(text, record, code._replace(python_before_setup=python), taken)


def _from_file(settings: Settings) -> Draft:
    """Draft the job file that `settings` name as their script. Only flags count among them."""
    path = settings.whole["script"].path("script")
    others = {**settings.whole, **settings.env, **settings.launch, **settings.sweep}
    for node in (n for key, n in others.items() if key not in ("script", "args", "snapshot")):
        raise node.error(
            f"{path} is a job file, which takes only sbatch's options. Write this in it."
        )
    try:
        with open(path, "rb") as file:
            text = file.read().decode("utf-8-sig", "surrogateescape")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    text = with_flags(text.replace("\r\n", "\n"), settings, os.path.basename(path))
    text = with_arguments(
        text, settings.whole["args"].texts("args") if "args" in settings.whole else []
    )
    here = os.path.abspath(job_text.found_in(text).get("chdir", "."))
    folder, taken = _project_folder(text, here), None
    if limit := snapshot_files.limit_bytes(settings.whole.get("snapshot"), by_default=True):
        taken = snapshot.take(snapshot_files.choose(ANY_SCRIPT, folder, text, limit), here)
    record, code = with_code(_record(taken), ANY_SCRIPT, folder)
    return Draft(_with_snapshot(text, taken) if taken else text, record, code, taken)


def with_flags(text: str, settings: Settings, name: str, kept: Mapping[str, str] = {}) -> str:
    """Write into a job file the options that are `kept` for it, and then those of the flags."""
    values = {key: directives.read_value(key, node) for key, node in settings.sbatch.items()}
    new = {key: "" if value is True else str(value) for key, value in values.items() if value}
    named = {} if "job-name" in job_text.found_in(text) else {"job-name": name}
    text = job_text.with_options(text, {**named, **kept})
    return job_text.with_options(text, new, dropped=values)


def with_arguments(text: str, arguments: list[str]) -> str:
    if arguments and not job_text.is_shell(text):
        raise UsageError("only a shell's job file can be given arguments. Write them into it.")
    lines = [" ".join(["set", "--", *map(quote, arguments)])] if arguments else []
    return job_text.with_first_lines(text, lines)


def _project_folder(text: str, here: str) -> str:
    """Return the folder to which a job file changes, if it names one outright."""
    for typed in re.findall(r"""(?m)^\s*cd\s+["']?([^\n"';&|#]+)""", text)[:1]:
        folder = os.path.join(here, os.path.expanduser(os.path.expandvars(typed.strip())))
        if os.path.isdir(folder):
            return os.path.realpath(folder)
    return here


def _with_snapshot(text: str, taken: Snapshot) -> str:
    if not job_text.is_shell(text):
        say("warning: the job file is for no shell that we know, so it runs the code of its start.")
        return text
    return job_text.with_first_lines(text, [f"export {each}" for each in snapshot_exports(taken)])
