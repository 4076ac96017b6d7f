"""Warn in a job's log where the job differs from what the user meant to run."""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping

from ddplaunch.base.debug import ignoring
from ddplaunch.base.options import Recovery
from ddplaunch.detect.entry import Entry
from ddplaunch.detect.script import scan
from ddplaunch.jobs.history import records
from ddplaunch.jobs.history.records import JobFolder
from ddplaunch.jobs.jobfile import project, setup_python, snapshot
from ddplaunch.jobs.jobfile.snapshot_paths import Snapshot


def of_code(folder: JobFolder, env: Mapping[str, str]) -> Iterator[str]:
    if not (code := folder.read(records.CODE, records.CodeRecord)):
        return
    python = shutil.which("python", path=env.get("PATH"))
    is_other = python and os.path.dirname(python) != os.path.dirname(sys.executable)
    if is_other and code.python_before_setup not in ("", python):
        yield (
            f"setup has put {python} first on PATH, but the job runs {sys.executable}. "
            + setup_python.FIX.format(sys.executable)
        )
    if changed := project.changed_files(code.root, code.files):
        job = folder.job()
        commit = f" at commit {job.commit[:10]}" if job and job.commit else ""
        since, fix = "was submitted", "drop --no-snapshot"
        if job and job.by_hand:
            since, fix = "first started", "submit it with `ddplaunch sbatch --submit FILE`"
        yield (
            f"the code has changed since this job {since}{commit}, and the job runs it as "
            f"it is now: {project.name_some(changed)}. To prevent that, {fix}."
        )


def of_scontrol(entry: Entry, recovery: Recovery, env: Mapping[str, str]) -> Iterator[str]:
    if env.get("ENVIRONMENT") != "BATCH" or shutil.which("scontrol", path=env.get("PATH")):
        return
    main = project.main_file(entry, os.getcwd()) or ""
    script = scan(Entry("script", main) if entry.kind == "program" else entry)
    may_ask = entry.function or script.calls_init or script.calls_should_stop
    if recovery.requeue_on or may_ask or (script.resumes and recovery.resume):
        yield (
            f"scontrol is not on PATH on {os.uname().nodename}, so this job cannot requeue itself. "
            "Start ddplaunch where Slurm's commands are, outside any container."
        )


def of_results(taken: Snapshot) -> Iterator[str]:
    """Warn of files written into the snapshot, as by a shell script that runs from its copy."""
    if names := snapshot.added_files(taken):
        yield (
            f"the job wrote {project.name_some(names)} among the copies of its code, in "
            f"{taken.code}. To have them in the project, start their paths at the working folder."
        )


def of_shell(entry: Entry, taken: Snapshot) -> Iterator[str]:
    main = project.main_file(entry, os.getcwd()) if entry.kind == "program" else None
    with ignoring(OSError), open(main or os.devnull, errors="replace") as file:
        replaces = re.search(r"PYTHONPATH=(?!\S*PYTHONPATH)", file.read(1 << 16))
        if replaces and (changed := snapshot.changed_files(taken)):
            yield (
                f"{main} replaces PYTHONPATH, so a Python that it starts, unless ddplaunch is "
                "installed in that, leaves the snapshot and reads today's "
                f"{project.name_some(changed)}. Add :$PYTHONPATH to that line."
            )
