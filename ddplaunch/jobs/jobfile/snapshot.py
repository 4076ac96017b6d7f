"""Store a snapshot beside the earlier ones, with which it shares files, and remove it again."""

import itertools
import json
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import say
from ddplaunch.jobs.jobfile.project import OUR_FOLDER
from ddplaunch.jobs.jobfile.snapshot_paths import Snapshot

_NEVER_LINKED = (".git", OUR_FOLDER, "__pycache__")
_MAX_LINKS = 1000  # in one folder
# By its path in the snapshot, each file's size, time of writing, and its source's time of change.
Contents = dict[str, list[int]]
_CONTENTS, _USERS = "contents.json", "users"


class Chosen(NamedTuple):
    root: str
    files: dict[str, os.stat_result]  # by their real paths
    frozen: set[str]  # those that a job reads from the snapshot, under their own paths


def own_folder(working_folder: str, name: str) -> Path:
    """Make a folder of ours in the project, where git does not see it."""
    ours = Path(os.path.realpath(working_folder), OUR_FOLDER)
    (ours / name).mkdir(parents=True, exist_ok=True)
    if not (ours / ".gitignore").exists():
        (ours / ".gitignore").write_text("*\n")
    return ours / name


def take(chosen: Chosen, working_folder: str) -> Snapshot | None:
    """Copy the files. If that fails, warn and return None, since the job may well work."""
    ours, snapshot = Path(os.path.realpath(working_folder), OUR_FOLDER), None
    try:
        for name in ("snapshots", "written"):
            own_folder(working_folder, name)
        earlier = max(_snapshots_in(working_folder), key=_taken_at, default=None)
        stamp = time.strftime("%Y%m%d-%H%M%S-")
        snapshot = Snapshot(tempfile.mkdtemp(prefix=stamp, dir=ours / "snapshots"))
        _fill(snapshot, chosen, earlier)
        return snapshot
    except BaseException as error:
        if snapshot:
            shutil.rmtree(snapshot.folder, ignore_errors=True)
        if not isinstance(error, OSError):
            raise
        say(
            f"warning: cannot take a snapshot in {ours} ({error.strerror}), so the job runs the "
            "code as it is at its start. Mend that, or give --no-snapshot."
        )
        return None


def _fill(snapshot: Snapshot, chosen: Chosen, earlier: Snapshot | None) -> None:
    def place(path: str) -> str:
        is_inside = f"{path}/".startswith(f"{chosen.root}/")
        return f"code{path[len(chosen.root) :]}" if is_inside else f"outside{path}"

    def link(target: str, name: str) -> None:
        os.symlink(target, f"{snapshot.folder}/{name}")
        contents[name] = []

    contents: Contents = {}
    before = _contents(earlier) if earlier else {}
    parents = {os.path.dirname(place(path)) for path in chosen.files}
    folders = {"code"} | {str(up) for each in parents for up in (each, *Path(each).parents[:-1])}
    for folder in sorted({*folders, "startup", _USERS}):
        os.mkdir(f"{snapshot.folder}/{folder}")
    for path, facts in chosen.files.items():
        name, same = place(path), [facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns]
        if stat.S_ISLNK(facts.st_mode):
            target = os.path.realpath(path)
            is_copied = target in chosen.files or place(target) in folders
            link(f"{snapshot.folder}/{place(target)}" if is_copied else target, name)
        elif (
            earlier and before.get(name) == same and _share(earlier, snapshot, name, same)
        ) or _copy(path, f"{snapshot.folder}/{name}", facts):
            contents[name] = same
    # What is not copied is still found beside the copies: data, results, compiled extensions.
    for folder in (each for each in folders if each.startswith("code")):
        with ignoring(OSError), os.scandir(chosen.root + folder[4:]) as listing:
            others = (e for e in listing if e.name not in _NEVER_LINKED)
            others = (
                e for e in others if not ((n := f"{folder}/{e.name}") in contents or n in folders)
            )
            for each in itertools.islice(others, _MAX_LINKS):
                link(each.path, f"{folder}/{each.name}")
    link(chosen.root, "original")
    shutil.copyfile(
        Path(__file__).with_name("snapshot_hook.py"), f"{snapshot.startup}/sitecustomize.py"
    )
    pairs = "".join(f"{path}\0{place(path)}\0" for path in chosen.frozen)
    Path(snapshot.folder, _CONTENTS).write_text(json.dumps(contents))
    Path(snapshot.folder, "frozen").write_bytes(os.fsencode(pairs))


def _copy(source: str, copy: str, facts: os.stat_result) -> bool:
    try:
        # A path would be redirected, if this process runs in a job that has a snapshot.
        descriptor = os.open(source, os.O_RDONLY)
    except (PermissionError, FileNotFoundError):
        return False
    with open(descriptor, "rb") as original, open(copy, "wb") as file:
        shutil.copyfileobj(original, file)
    os.chmod(copy, facts.st_mode & 0o555)  # Other snapshots may come to share it.
    os.utime(copy, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    return True


def _is_unchanged(path: str, facts: list[int]) -> bool:
    now = os.lstat(path)
    return [now.st_size, now.st_mtime_ns] == facts[:2] if facts else stat.S_ISLNK(now.st_mode)


def _share(earlier: Snapshot, snapshot: Snapshot, name: str, facts: list[int]) -> bool:
    with ignoring(OSError):
        if _is_unchanged(f"{earlier.folder}/{name}", facts):
            os.link(f"{earlier.folder}/{name}", f"{snapshot.folder}/{name}")
            return True
    return False


def _contents(snapshot: Snapshot) -> Contents:
    with ignoring(OSError, ValueError, TypeError):
        return dict(json.loads(Path(snapshot.folder, _CONTENTS).read_text()))
    return {}


def _snapshots_in(working_folder: str) -> Iterator[Snapshot]:
    """Yield this user's snapshots, apart from those of earlier releases, which list no files."""
    for path in Path(working_folder, OUR_FOLDER, "snapshots").glob("*"):
        if os.access(path / _CONTENTS, os.R_OK) and path.stat().st_uid == os.getuid():
            yield Snapshot(os.path.realpath(path))


def _taken_at(snapshot: Snapshot) -> float:
    with ignoring(OSError):
        return os.stat(f"{snapshot.folder}/{_CONTENTS}").st_mtime
    return 0


def added_files(snapshot: Snapshot) -> list[str]:
    """List the files that a job has written among the copies."""
    found = (Path(top, name) for top, _, names in os.walk(snapshot.code) for name in names)
    known, taken_at = _contents(snapshot), os.stat(snapshot.startup).st_mtime
    names = (
        str(path.relative_to(snapshot.folder)) for path in found if "__pycache__" not in path.parts
    )
    new = (name for name in names if name not in known)
    return sorted(n[5:] for n in new if os.lstat(f"{snapshot.folder}/{n}").st_ctime > taken_at)


def changed_files(snapshot: Snapshot) -> list[str]:
    """List the project's files that no longer are as they were copied."""

    def has_changed(name: str, facts: list[int]) -> bool:
        with ignoring(OSError):
            return bool(facts) and not _is_unchanged(f"{snapshot.original}/{name}", facts)
        return True

    copies = {name[5:]: facts for name, facts in _contents(snapshot).items() if name[:5] == "code/"}
    return sorted(name for name, facts in copies.items() if has_changed(name, facts))


def note_user(snapshot: Snapshot, name: str, record: str) -> None:
    """Keep the snapshot while the folder `record` is there."""
    with ignoring(OSError):
        Path(snapshot.folder, _USERS, name).write_bytes(os.fsencode(record))


def remove_unused(working_folder: str, may_yet_run: Callable[[str], bool]) -> None:
    """Remove the snapshots whose jobs have left the record. One with no job may be a file's."""
    for snapshot in _snapshots_in(working_folder):
        with ignoring(OSError):
            users = list(Path(snapshot.folder, _USERS).iterdir())
            is_recorded = any(os.path.exists(user.read_bytes()) for user in users)
            if users and not is_recorded and not any(may_yet_run(user.name) for user in users):
                remove(snapshot)


def remove(snapshot: Snapshot) -> None:
    """Remove what we have put there and has not changed, and the folders that this empties."""
    for name, facts in _contents(snapshot).items():
        with ignoring(OSError):
            if _is_unchanged(f"{snapshot.folder}/{name}", facts):
                os.unlink(f"{snapshot.folder}/{name}")
    ours = Path(snapshot.folder)
    for path in (*ours.glob(f"{_USERS}/*"), *ours.glob("startup/**/sitecustomize.*")):
        path.unlink()
    for name in ("frozen", _CONTENTS):
        (ours / name).unlink(missing_ok=True)
    for folder, _, _ in os.walk(ours, topdown=False):
        with ignoring(OSError):
            os.rmdir(folder)
    with ignoring(OSError):  # This fails while there are others.
        ours.parent.rmdir()
        shutil.rmtree(ours.parents[1] / "written")
        if os.listdir(ours.parents[1]) == [".gitignore"]:
            shutil.rmtree(ours.parents[1])
