"""Keep two runs from writing to one folder, and say when a run loads what another has saved.

The folder has a file that names its last writer. A run holds a lock on that file until it ends.
Only rank 0 calls these functions.
"""

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ddplaunch import schedulers
from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError, say
from ddplaunch.rank.api import world

_FILE = ".ddplaunch-owner"
_FIX = "Give each its own folder, as with --placeholders and 'runs/{job}/{task}'."
_held: dict[Path, TextIO] = {}

Owner = dict[str, Any]


@functools.cache
def _arguments() -> str:
    """Return a digest of the script's arguments, since they may hold secrets."""
    return hashlib.sha256(os.fsencode("\0".join(sys.argv[1:]))).hexdigest()[:16]


def this_run() -> Owner:
    allocation = schedulers.current()
    config = world.entered.config if world.entered else None
    run = config.run_id if config else allocation.run_id()
    return {
        "run": run,
        "name": allocation.job_name() or (run and f"run {run}") or f"process {os.getpid()}",
        "array": allocation.array_id(),
        "arguments": _arguments(),
        "start": [allocation.requeues, config.restart_count if config else 0],
    }


def is_in_job() -> bool:
    allocation = schedulers.current()
    return bool(allocation.job_id or allocation.array_id())


def _owner(folder: Path) -> Owner:
    with ignoring(OSError, ValueError, TypeError):
        return dict(json.loads((folder / _FILE).read_text()))
    return {}


def _refuse_sibling(folder: Path, owner: Owner, us: Owner) -> None:
    is_sibling = us["array"] and owner.get("array") == us["array"] and owner["run"] != us["run"]
    if is_sibling and owner["arguments"] != us["arguments"]:
        raise LaunchError(
            f"{folder} belongs to {owner['name']}, a task of this sweep with other values. {_FIX}"
        )


def _write(file: TextIO, owner: Owner) -> None:
    file.seek(0)
    file.truncate()
    file.write(json.dumps(owner))
    file.flush()


def claim(folder: Path) -> TextIO:
    """Take the folder for this run, or raise if it is another's."""
    path, us = Path(os.path.realpath(folder), _FILE), this_run()
    if path in _held and path.exists():
        return _held[path]
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as on_error:
        file = on_error.enter_context(path.open("a+"))
        is_locked_out = False
        with ignoring(OSError):  # Some file systems have no locks.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                is_locked_out = True
        owner = _owner(folder)
        _refuse_sibling(folder, owner, us)
        # The lock of a node that we have lost may last for a while.
        was_ours = us["run"] and owner.get("run") == us["run"] and owner["start"] < us["start"]
        if is_locked_out and not was_ours:
            raise LaunchError(f"{owner.get('name', 'another run')} is writing to {folder}. {_FIX}")
        _write(file, us | {"saved": owner.get("saved")})
        on_error.pop_all()
    _held[path] = file
    return file


@contextlib.contextmanager
def writing(folder: Path, step: int | None) -> Iterator[None]:
    """Hold the folder for a save, and then note who made that."""
    file = claim(folder)
    try:
        yield
        with ignoring(OSError):
            _write(file, this_run() | {"saved": signature(step)})
    finally:
        if not this_run()["run"]:  # This may be a notebook, which goes on to start a run.
            _held.pop(Path(file.name)).close()


def signature(step: int | None) -> Owner:
    """Return what a checkpoint says of its origin."""
    us = this_run()
    return {"run": us["run"], "name": us["name"], "step": step}


def announce(saved: Owner | None, path: object) -> None:
    """Say so if what is being loaded, with this signature, comes from another run."""
    if saved and saved.get("run") and saved["run"] != this_run()["run"]:
        step = "" if saved["step"] is None else f" at step {saved['step']}"
        say(f"loading from {path}, which {saved['name']} saved{step}")


def check_reading(folder: Path, is_empty: bool) -> None:
    """Raise if the folder is a sibling's. A task claims an empty one now, before it trains."""
    owner, us = _owner(folder), this_run()
    _refuse_sibling(folder, owner, us)
    if is_empty and us["array"]:
        with ignoring(OSError):
            claim(folder)
    elif not is_empty:
        announce(owner.get("saved"), folder)
