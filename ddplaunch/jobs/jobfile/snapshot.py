"""Copy the project's code for `--snapshot`, and make a job run that copy from its folder."""

import os
import shutil
import stat
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError, UsageError, say
from ddplaunch.jobs.jobfile import project
from ddplaunch.jobs.jobfile.job import Job
from ddplaunch.jobs.jobfile.project import OUR_FOLDER, Project
from ddplaunch.jobs.jobfile.snapshot_paths import Snapshot

_MAX_FILES = 50_000
_NEVER_LINKED = (".git", OUR_FOLDER, "__pycache__")
# A folder that holds only these is there for results or data, so it stays the project's own.
_KEEP_A_FOLDER = (".gitkeep", ".keep", ".gitignore")
_SHELLS = ("bash", "sh", "zsh")


def take(job: Job) -> tuple[Job, Snapshot]:
    """Copy the code, and return the job as it runs from that copy."""
    try:
        code = project.at(project.root_of(job.entry, job.working_folder))
    except LaunchError as error:
        raise UsageError(
            f"--snapshot takes what git tracks or does not ignore, but {error}. "
            "Make the code a git repository (`git init`), or drop --snapshot."
        ) from None
    sizes = dict(_sizes(code))
    _check_size(sizes, job.snapshot_bytes)
    parent = Path(job.working_folder, OUR_FOLDER, "snapshots")
    if os.pathsep in str(parent):
        raise UsageError(
            f"PYTHONPATH cannot hold {parent}, because of its colon. Work in another folder."
        )
    snapshot = None
    try:
        parent.mkdir(parents=True, exist_ok=True)
        if not (ignore := parent.parent / ".gitignore").exists():
            ignore.write_text("*\n")
        snapshot = Snapshot(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
        _copy(code.root, list(sizes), snapshot)
        return _pointed_at(snapshot, job, code.root), snapshot
    except BaseException as error:
        if snapshot:
            snapshot.discard()
        if not isinstance(error, OSError):
            raise
        raise LaunchError(
            f"cannot take a snapshot in {parent}: {error}. Mend that, or drop --snapshot."
        ) from None


def _sizes(code: Project) -> Iterator[tuple[str, int]]:
    for path in code.tracked + code.untracked:
        # git still lists a file that has been deleted.
        with ignoring(FileNotFoundError, NotADirectoryError):
            facts = os.lstat(os.path.join(code.root, path))
            is_file = stat.S_ISREG(facts.st_mode) or stat.S_ISLNK(facts.st_mode)
            if is_file and os.path.basename(path) not in _KEEP_A_FOLDER:
                yield path, facts.st_size


def _check_size(sizes: dict[str, int], limit_bytes: int) -> None:
    def megabytes(size: int) -> str:
        return f"{size / (1 << 20):,.1f}".removesuffix(".0") + " MB"

    if (total := sum(sizes.values())) > limit_bytes:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
        raise UsageError(
            f"the snapshot would hold {megabytes(total)}, over its limit of "
            f"{megabytes(limit_bytes)}. The largest files are "
            f"{', '.join(f'{path} ({megabytes(sizes[path])})' for path in largest)}. "
            "Put data in .gitignore (after `git rm --cached`, if it is tracked), "
            f"or raise the limit with --snapshot={(total >> 20) + 1}M."
        )
    if len(sizes) > _MAX_FILES:
        ((folder, count),) = Counter(path.partition("/")[0] for path in sizes).most_common(1)
        raise UsageError(
            f"the snapshot would hold {len(sizes):,} files, over its limit of {_MAX_FILES:,}; "
            f"{count:,} are in {folder}. Put data in .gitignore."
        )


def _copy(root: str, paths: list[str], snapshot: Snapshot) -> None:
    folders = {""} | {str(parent) for path in paths for parent in Path(path).parents[:-1]}
    for folder in sorted(folders):
        os.mkdir(os.path.join(snapshot.code, folder))
    for path in paths:
        source, copy = os.path.join(root, path), os.path.join(snapshot.code, path)
        if not os.path.islink(source):
            shutil.copy2(source, copy)
        elif (target := Path(os.path.realpath(source))).is_relative_to(root):
            os.symlink(Path(snapshot.code, target.relative_to(root)), copy)
        else:
            os.symlink(target, copy)
    # What git ignores is still found beside the code: data, results, compiled extensions.
    for folder in folders:
        copied = os.listdir(os.path.join(snapshot.code, folder))
        for name in set(os.listdir(os.path.join(root, folder))) - {*copied, *_NEVER_LINKED}:
            os.symlink(os.path.join(root, folder, name), os.path.join(snapshot.code, folder, name))
    os.mkdir(snapshot.startup)
    os.symlink(root, snapshot.original)
    hook = Path(__file__).with_name("snapshot_hook.py")
    shutil.copyfile(hook, os.path.join(snapshot.startup, "sitecustomize.py"))


def _pointed_at(snapshot: Snapshot, job: Job, root: str) -> Job:
    """Return the job with its script and its imports taken from the snapshot."""

    def copy_of(path: str) -> str | None:
        copy = os.path.join(snapshot.code, os.path.relpath(path, root))
        is_copy = Path(os.path.realpath(copy)).is_relative_to(os.path.realpath(snapshot.code))
        return copy if is_copy and os.path.exists(copy) else None

    entry, main = job.entry, project.main_file(job.entry, job.working_folder)
    if main and not (copy := copy_of(main)):
        raise UsageError(
            f"git ignores {main}, so the snapshot would lack it. Add it with `git add --force`."
        )
    if main and copy and entry.kind != "module":
        if entry.kind == "script" or os.sep in entry.target:
            entry = entry._replace(target=copy)
        elif entry.target in _SHELLS or entry.target.startswith("python"):
            entry = entry._replace(arguments=[copy, *entry.arguments[1:]])
    job = job._replace(entry=entry, python_path=snapshot.startup)
    named = dict(project.named_files(job.all_arguments, job.working_folder))
    if live := [typed for typed, path in named.items() if copy_of(path)]:
        say(
            f"warning: arguments are not rewritten, so the job reads {project.name_some(live)} "
            "from the working folder, edits included. For the snapshot's copy, add --placeholders "
            f"and write {{code}}/{os.path.relpath(named[live[0]], job.working_folder)}."
        )
    return job
