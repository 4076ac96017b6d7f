"""Ask git for the code behind a job, and tell whether it has changed since."""

import hashlib
import itertools
import os
import stat
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ddplaunch.base import processes
from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError, UsageError
from ddplaunch.detect.entry import Entry, find_module
from ddplaunch.jobs.jobfile.snapshot_hook import SETTINGS

OUR_FOLDER = ".ddplaunch"
CODE_SUFFIXES = (".py", ".pyx", ".sh", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h")
_MAX_WATCHED, _MAX_WATCHED_BYTES = 2_000, 1 << 20
_GIT_S = 60
_MAX_IN_A_FOLDER, _MAX_LOOKED_AT = 10_000, 100_000

# This maps each path from the project's root to its size, time of change and digest.
Fingerprint = Mapping[str, tuple[int, int, str]]


class Project(NamedTuple):
    """This lists the files of a repository and of those inside it."""

    root: str
    tracked: list[str]  # paths from the root
    untracked: list[str]  # and not ignored
    in_git: bool = True
    is_whole: bool = True  # False if there were too many files to look at


def _git(folder: str, *arguments: str, patience_s: float = _GIT_S) -> str:
    # A hook's GIT_DIR, say, would point every call at one repository.
    dropped = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    env = {name: value for name, value in os.environ.items() if name not in dropped}
    command = ["git", "-C", folder, *arguments]
    try:
        done = subprocess.run(command, env=env, capture_output=True, timeout=patience_s)
    except FileNotFoundError:
        raise UsageError("git is not on PATH") from None
    except subprocess.TimeoutExpired:
        raise LaunchError(f"git gave no answer in {patience_s} s for {folder}") from None
    if done.returncode:
        words = os.fsdecode(done.stderr).strip().partition("\n")[0].removeprefix("fatal: ")
        raise UsageError(f"in {folder}, git says: {words}")
    return os.fsdecode(done.stdout)


def main_file(entry: Entry, working_folder: str) -> str | None:
    """Return the user's own file or folder that the job starts from, if one can be found."""
    path = os.path.join(working_folder, entry.target)
    if entry.kind == "module":
        specs = find_module(entry.target, [working_folder, *sys.path])
        path = next((spec.origin for spec in reversed(specs) if spec.origin), "")
    elif entry.kind == "program" and os.sep not in entry.target:  # The line is like `bash run.sh`.
        path = os.path.join(working_folder, *entry.arguments[:1])
        path = path if path.endswith(CODE_SUFFIXES) else ""
    path = path and os.path.realpath(path)
    is_installed = "-packages/" in path or path.startswith((sys.prefix + "/bin/", "/usr/bin/"))
    is_installed |= path.startswith(processes.OUR_FOLDER)
    return path if os.path.exists(path) and not is_installed else None


def root_of(entry: Entry, working_folder: str) -> str:
    """Return the root of the script's repository, else of the working folder's.

    Its errors give only a cause, to which the caller adds the fix.
    """
    start = main_file(entry, working_folder) or working_folder
    folder = start if os.path.isdir(start) else os.path.dirname(start)
    # From inside a submodule, this finds the whole project.
    roots = _git(folder, "rev-parse", "--show-superproject-working-tree", "--show-toplevel")
    return os.path.realpath(roots.partition("\n")[0])


def commit_at(root: str) -> str:
    """Return the current commit, or nothing before the first one and outside a repository."""
    with ignoring(LaunchError):
        return _git(root, "rev-parse", "--verify", "HEAD").strip()
    return ""


def around(entry: Entry, working_folder: str) -> Project:
    """List the script's repository. Outside one, list the sources and settings near the script."""
    with ignoring(LaunchError):
        return at(root_of(entry, working_folder))
    start = os.path.realpath(main_file(entry, working_folder) or working_folder)
    folder, here = (
        start if os.path.isdir(start) else os.path.dirname(start),
        os.path.realpath(working_folder),
    )
    root = here if (folder + os.sep).startswith(here + os.sep) else folder
    found, folders, looked_at = Project(root, [], [], False), list(dict.fromkeys([folder, root])), 0
    for each in folders:  # It grows, so that the nearest folders come first.
        entries: list[os.DirEntry[str]] = []
        with ignoring(OSError), os.scandir(each) as listing:
            entries = list(itertools.islice(listing, _MAX_IN_A_FOLDER))
        if each != root and {"pyvenv.cfg", "conda-meta"} & {e.name for e in entries}:
            continue
        if (looked_at := looked_at + len(entries)) > _MAX_LOOKED_AT:
            return found._replace(is_whole=False)
        for one in (e for e in entries if not e.name.startswith((".", "__pycache__"))):
            if one.name.endswith(CODE_SUFFIXES + SETTINGS):
                found.untracked.append(os.path.relpath(one.path, root))
            elif one.is_dir(follow_symlinks=False) and one.path != folder:
                folders.append(one.path)
    return found


def at(root: str, patience_s: float = _GIT_S) -> Project:
    found = Project(root, [], [])
    _list(found, "", patience_s)
    return found


def _list(found: Project, prefix: str, patience_s: float) -> None:
    """Add a folder's files, and those of each inner repository, which git lists as one entry."""
    root, tracked, untracked, *_ = found
    command = ["ls-files", "-z", "--stage", "-t", "--cached", "--others", "--exclude-standard"]
    lines = _git(os.path.join(root, prefix), *command, patience_s=patience_s).split("\0")[:-1]
    names = {
        line[2:] if line[0] == "?" else line.partition("\t")[2]: (line[0], line[2:8] == "160000")
        for line in lines
    }
    # An environment that nobody has told git to ignore is still no part of the code.
    markers = ("/pyvenv.cfg", "/conda-meta/history")
    environments = tuple(n.removesuffix(m) + "/" for n in names for m in markers if n.endswith(m))
    for name, (tag, is_submodule) in names.items():
        path = os.path.join(prefix, name.rstrip("/"))
        if (tag == "?" and name.startswith(environments)) or {OUR_FOLDER, "__pycache__"} & set(
            name.split("/")
        ):
            continue
        if not (is_submodule or name.endswith("/")):
            (untracked if tag == "?" else tracked).append(path)
        elif os.path.exists(os.path.join(root, path, ".git")):
            _list(found, path, patience_s)


def is_edited(project: Project, patience_s: float) -> bool:
    if any(path.endswith(".py") for path in project.untracked):
        return True
    command = ["--no-optional-locks", "status", "--porcelain", "--untracked-files=no"]
    return bool(_git(project.root, *command, patience_s=patience_s))


def named_files(arguments: Iterable[str], working_folder: str) -> Iterator[tuple[str, str]]:
    """Yield the code and settings files that arguments name, each as typed and as a real path."""
    for word in arguments:
        typed = word.rpartition("=")[2]
        path = os.path.join(working_folder, typed)
        if typed.endswith(CODE_SUFFIXES + SETTINGS) and os.path.isfile(path):
            yield typed, os.path.realpath(path)


def code_files(project: Project) -> list[str]:
    """List sources and tracked settings. Untracked YAML or JSON is often a result."""
    files = [path for path in project.tracked + project.untracked if path.endswith(CODE_SUFFIXES)]
    return files + [path for path in project.tracked if path.endswith(SETTINGS)]


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _digest_of(path: str) -> str:
    with open(path, "rb") as file:
        return digest(file.read(_MAX_WATCHED_BYTES + 1))


def fingerprint(root: str, paths: Iterable[str]) -> Fingerprint:
    """Note the state of these files, so that `changed_files` can tell an edit later."""
    found = {}
    for path in list(dict.fromkeys(paths))[:_MAX_WATCHED]:
        with ignoring(OSError):
            facts = os.stat(whole := os.path.join(root, path))
            if stat.S_ISREG(facts.st_mode) and facts.st_size <= _MAX_WATCHED_BYTES:
                found[path] = (facts.st_size, facts.st_ctime_ns, _digest_of(whole))
    return found


def changed_files(root: str, before: Fingerprint) -> list[str]:
    """List the files that differ from their fingerprint, without git, which nodes often lack."""

    def has_changed(path: str) -> bool:
        size, changed_at, old_digest = before[path]
        with ignoring(OSError):
            facts = os.stat(whole := os.path.join(root, path))
            is_touched = (facts.st_size, facts.st_ctime_ns) != (size, changed_at)
            return is_touched and _digest_of(whole) != old_digest
        return True

    return sorted(filter(has_changed, before))


def name_some(paths: Sequence[str], shown: int = 3) -> str:
    more = f" and {len(paths) - shown} more" if len(paths) > shown else ""
    return ", ".join(paths[:shown]) + more
