"""The code behind a job, as git sees it, and whether it has changed since."""

import contextlib
import hashlib
import os
import stat
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ddplaunch.detect.entry import Entry, find_module
from ddplaunch.errors import LaunchError, UsageError

OUR_FOLDER = ".ddplaunch"
CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".jsonnet", ".toml", ".gin", ".cfg", ".ini", ".conf")
_CODE_SUFFIXES = (".py", ".pyx", ".sh", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h")
_MAX_WATCHED, _MAX_WATCHED_BYTES = 2_000, 1 << 20
_GIT_S = 60

# By path from the project's root: size, time of change and digest.
Fingerprint = Mapping[str, tuple[int, int, str]]


class Project(NamedTuple):
    root: str
    tracked: list[str]  # paths from the root
    untracked: list[str]  # and not ignored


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
    """The user's own file or folder that the job starts from, if one can be found."""
    path = os.path.join(working_folder, entry.target)
    if entry.kind == "module":
        specs = find_module(entry.target, [working_folder, *sys.path])
        path = next((spec.origin for spec in reversed(specs) if spec.origin), "")
    elif entry.kind == "program" and os.sep not in entry.target:  # as in `bash run.sh`
        path = os.path.join(working_folder, *entry.arguments[:1])
        path = path if path.endswith(_CODE_SUFFIXES) else ""
    path = path and os.path.realpath(path)
    is_installed = "-packages/" in path or path.startswith((sys.prefix + "/bin/", "/usr/bin/"))
    return path if os.path.exists(path) and not is_installed else None


def root_of(entry: Entry, working_folder: str) -> str:
    """Of the script's repository, else of the working folder's. Errors give a cause alone."""
    start = main_file(entry, working_folder) or working_folder
    folder = start if os.path.isdir(start) else os.path.dirname(start)
    # From a submodule, the whole project.
    roots = _git(folder, "rev-parse", "--show-superproject-working-tree", "--show-toplevel")
    return os.path.realpath(roots.partition("\n")[0])


def commit_at(root: str) -> str:
    """Empty before the first, and outside a repository."""
    with contextlib.suppress(LaunchError):
        return _git(root, "rev-parse", "--verify", "HEAD").strip()
    return ""


def at(root: str, patience_s: float = _GIT_S) -> Project:
    found = Project(root, [], [])
    _list(found, "", patience_s)
    return found


def _list(found: Project, prefix: str, patience_s: float) -> None:
    """git names a submodule, or a repository inside another, as one entry."""
    root, tracked, untracked = found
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
        if name.startswith(environments) or {OUR_FOLDER, "__pycache__"} & set(name.split("/")):
            continue
        if not (is_submodule or name.endswith("/")):
            (untracked if tag == "?" else tracked).append(path)
        elif os.path.exists(os.path.join(root, path, ".git")):
            _list(found, path, patience_s)


def is_edited(project: Project, patience_s: float) -> bool:
    """Whether the commit alone does not describe the code."""
    if any(path.endswith(".py") for path in project.untracked):
        return True
    command = ["--no-optional-locks", "status", "--porcelain", "--untracked-files=no"]
    return bool(_git(project.root, *command, patience_s=patience_s))


def named_files(arguments: Iterable[str], working_folder: str) -> Iterator[tuple[str, str]]:
    """Code and settings that arguments name: each path as typed, and as it really is."""
    for word in arguments:
        typed = word.rpartition("=")[2]
        path = os.path.join(working_folder, typed)
        if typed.endswith((*_CODE_SUFFIXES, *CONFIG_SUFFIXES)) and os.path.isfile(path):
            yield typed, os.path.realpath(path)


def code_files(project: Project) -> list[str]:
    """Results are often untracked YAML or JSON, so of untracked files only sources count."""
    files = [path for path in project.tracked + project.untracked if path.endswith(_CODE_SUFFIXES)]
    return files + [path for path in project.tracked if path.endswith(CONFIG_SUFFIXES)]


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _digest_of(path: str) -> str:
    with open(path, "rb") as file:
        return digest(file.read(_MAX_WATCHED_BYTES + 1))


def fingerprint(root: str, paths: Iterable[str]) -> Fingerprint:
    found = {}
    for path in list(dict.fromkeys(paths))[:_MAX_WATCHED]:
        with contextlib.suppress(OSError):
            facts = os.stat(whole := os.path.join(root, path))
            if stat.S_ISREG(facts.st_mode) and facts.st_size <= _MAX_WATCHED_BYTES:
                found[path] = (facts.st_size, facts.st_ctime_ns, _digest_of(whole))
    return found


def changed_files(root: str, before: Fingerprint) -> list[str]:
    """It needs no git, which compute nodes often lack, and reads only files that were touched."""

    def has_changed(path: str) -> bool:
        size, changed_at, old_digest = before[path]
        try:
            facts = os.stat(whole := os.path.join(root, path))
            is_touched = (facts.st_size, facts.st_ctime_ns) != (size, changed_at)
            return is_touched and _digest_of(whole) != old_digest
        except OSError:
            return True

    return sorted(filter(has_changed, before))


def name_some(paths: Sequence[str], shown: int = 3) -> str:
    return ", ".join(paths[:shown]) + f" and {len(paths) - shown} more" * (len(paths) > shown)
