"""Save and load state that is the same on every rank."""

import contextlib
import hashlib
import os
import pickle
import re
import zipfile
from collections.abc import Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ddplaunch.base.debug import debug, ignoring
from ddplaunch.base.errors import LaunchError
from ddplaunch.rank.api import peers, stores

# Each save gets a new name: NFS clients may go on seeing the old file behind a reused name.
_NAME = re.compile(r"checkpoint-\d{8}\.pt")
_DRAFT = ".checkpoint.partial"
_KEPT = 2
# classes by name, as their modules have moved
_SHARDED = {"DTensor", "ShardedTensor", "FlatParameter"}
_TAIL_BYTES = 1 << 20


def save_checkpoint(state: object, folder: str | os.PathLike[str]) -> None:
    """Write rank 0's `state` to a new file in `folder`, whole or not at all.

    Any other rank that calls this waits until the file is there. The newest two files are kept.
    """
    job = peers.find()
    _refuse_shards(state, "state", set())
    if peers.was_led_by_another():
        return
    key = job.next_key("save_checkpoint")
    if job.rank != 0:
        stores.await_release(job.store, f"{key}/begun")
        stores.await_release(job.store, key, however_long=True)
        problem = job.store.get(f"{key}/problem").decode()
    else:
        stores.release(job.store, f"{key}/begun")
        try:
            problem = _try_to_write(state, Path(folder))
        except BaseException:
            stores.release(job.store, key, "rank 0 failed inside save_checkpoint()")
            raise
        job.store.set(f"{key}/problem", problem.encode(errors="replace").decode())
        stores.release(job.store, key)
    if problem:
        raise LaunchError(problem)


def load_checkpoint(folder: str | os.PathLike[str], *, weights_only: bool = True) -> Any:
    """Return the newest state saved in `folder`, or None.

    Every rank must call it, and gets the same. Tensors saved from a GPU arrive on this rank's
    device. `weights_only` is torch.load's.
    """
    job = peers.find()
    # Rank 0 chooses, since another node's listing of the folder may be out of date.
    name = job.gather("load_checkpoint", _newest(Path(folder)) if job.rank == 0 else None)[0]
    if name is None:
        return None
    path = Path(folder, name)
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("rb"))
            mine = _fingerprint(file), ""
        except OSError as error:
            mine = "", f"cannot read {path} ({error.strerror})"
        found = job.gather("load_checkpoint", mine)
        for rank, (fingerprint, problem) in enumerate(found):
            if problem or fingerprint != found[0][0]:
                raise LaunchError(
                    f"rank {rank} {problem or f'and rank 0 see different files as {path}'}. "
                    "Keep checkpoints in one folder that every node can read."
                )
        return _read(file, path, weights_only)


def _refuse_shards(value: object, where: str, seen: set[int]) -> None:
    if kinds := _SHARDED & {kind.__name__ for kind in type(value).__mro__}:
        raise LaunchError(
            f"{where} is a {min(kinds)}, of which each rank holds a part, but save_checkpoint "
            "writes only what rank 0 holds. Save sharded state with torch.distributed.checkpoint."
        )
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.nn.Module | torch.optim.Optimizer) or is_dataclass(value):
        for name, item in getattr(value, "__dict__", {}).items():
            _refuse_shards(item, f"{where}.{name}", seen)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            _refuse_shards(item, f"{where}[{key!r}]", seen)


def _saved(folder: Path) -> list[str]:
    return sorted(filter(_NAME.fullmatch, os.listdir(folder)))


def _newest(folder: Path) -> str | None:
    try:
        return max(_saved(folder), default=None)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise LaunchError(
            f"cannot list the checkpoints in {folder} ({error.strerror}). "
            "Name the folder that save_checkpoint was given."
        ) from None


def _try_to_write(state: object, folder: Path) -> str:
    """Write the checkpoint. Return the file system's error as a message, or "" on success."""
    try:
        _write(state, folder)
    except (OSError, RuntimeError) as error:
        # torch's writer, closing a file that it could not write, raises an error of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        return (
            f"cannot save a checkpoint in {folder} on {os.uname().nodename} ({cause.strerror}); "
            "earlier ones are unharmed. Use a folder that you can write to, with room for it."
        )
    return ""


def _write(state: object, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    earlier = _saved(folder)
    number = int(earlier[-1].removeprefix("checkpoint-").removesuffix(".pt")) if earlier else 0
    draft = folder / _DRAFT
    draft.unlink(missing_ok=True)  # A writer that was killed may have left one.
    try:
        with draft.open("xb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        draft.rename(folder / f"checkpoint-{number + 1:08}.pt")
    finally:
        draft.unlink(missing_ok=True)
    # The new name must outlive a power cut before an old one goes. Some file systems refuse.
    descriptor = os.open(folder, os.O_RDONLY)
    with ignoring(OSError):
        os.fsync(descriptor)
    os.close(descriptor)
    for name in earlier[: 1 - _KEPT]:
        (folder / name).unlink(missing_ok=True)


def _fingerprint(file: BinaryIO) -> str:
    """Identify a file by its size and its end, where torch.save's zip has all its checksums."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - _TAIL_BYTES))
    tail = file.read()
    file.seek(0)
    return f"{size}:{hashlib.sha256(tail).hexdigest()}"


def _is_whole(file: BinaryIO) -> bool:
    """Verify the checksums that torch.save writes, since torch.load does not."""
    try:
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                # A checksum of 0 means that checksums were turned off.
                for part in filter(lambda part: part.CRC, archive.infolist()):
                    with archive.open(part) as content:
                        while content.read(_TAIL_BYTES):
                            pass
    except Exception as error:  # zipfile raises many kinds of error for a bad header.
        debug(f"the checkpoint failed verification: {error!r}")
        return False
    file.seek(0)
    return True


def _damaged(path: Path) -> LaunchError:
    return LaunchError(
        f"{path} is damaged, or torch.save did not write it. "
        "Move it away to resume from the checkpoint before it."
    )


def _read(file: BinaryIO, path: Path, weights_only: bool) -> Any:
    device = str(peers.own_device())

    def place(storage: Any, saved_on: str) -> Any:
        # What was kept on the CPU has to be there: a generator's state, Adam's step count.
        home = "cpu" if saved_on == "cpu" else device
        return torch.serialization.default_restore_location(storage, home)

    if not _is_whole(file):
        raise _damaged(path)
    try:
        return torch.load(file, place, weights_only=weights_only)
    except (pickle.UnpicklingError, EOFError, OSError, RuntimeError) as error:
        if refused := re.search(r"(?:GLOBAL|Unsupported class) (\S+)", str(error)):
            raise LaunchError(
                f"{path} holds a {refused[1]}, and loading objects can run code. If you trust the "
                "file, call load_checkpoint with weights_only=False."
            ) from None
        if isinstance(error, RuntimeError) and "PytorchStreamReader" not in str(error):
            raise  # The file is not at fault: a GPU may be out of memory, say.
        raise _damaged(path) from error
