"""Warn in a job's log where the job differs from what the user meant to run."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping

from ddplaunch.base.options import Recovery
from ddplaunch.detect.entry import Entry
from ddplaunch.detect.script import scan
from ddplaunch.jobs.history import records
from ddplaunch.jobs.history.records import JobFolder
from ddplaunch.jobs.jobfile import project, setup_python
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
        yield (
            f"the code has changed since this job was submitted{commit}, and the job runs it as "
            f"it is now: {project.name_some(changed)}. To prevent that, submit with --snapshot."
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


def of_results(snapshot: Snapshot) -> Iterator[str]:
    """Warn of files written into the snapshot, as when a path is built from `__file__`."""
    taken_at, written = os.stat(snapshot.startup).st_mtime, []
    for folder, folders, files in os.walk(snapshot.code):
        folders[:] = set(folders) - {"__pycache__"}
        paths = (os.path.join(folder, name) for name in files)
        written += [path for path in paths if os.lstat(path).st_ctime > taken_at]
    if written:
        names = sorted(os.path.relpath(path, snapshot.code) for path in written)
        yield (
            f"the script wrote {project.name_some(names)} beside its code, which is in "
            f"{snapshot.code}. To have results in the project, make their folder before you "
            "submit, and let git ignore it."
        )
