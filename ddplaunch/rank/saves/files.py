"""Write one file of a checkpoint whole or not at all, and read it only if it is whole."""

import hashlib
import os
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ddplaunch.base.debug import debug, ignoring
from ddplaunch.base.errors import LaunchError

DRAFTS = ".checkpoint*.partial"
_TAIL_BYTES = 1 << 20


class Damaged(LaunchError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged, or torch.save did not write it. Move it away.")
        self.path = path


def write_draft(state: object, folder: Path) -> Path:
    """Write `state` to a hidden file, and flush that to the disk. Raise OSError if it fails."""
    draft = folder / DRAFTS.replace("*", f"-{os.urandom(6).hex()}")
    try:
        with draft.open("xb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
    except BaseException as error:
        draft.unlink(missing_ok=True)
        # torch's writer, closing a file that it could not write, raises an error of its own.
        if isinstance(error, RuntimeError) and isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
    return draft


def flush(path: Path) -> None:
    """Make a file, or a folder's names, outlive a power cut. Some file systems refuse."""
    descriptor = os.open(path, os.O_RDONLY)
    with ignoring(OSError):
        os.fsync(descriptor)
    os.close(descriptor)


def fingerprint(file: BinaryIO) -> str:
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


def read(file: BinaryIO, path: Path, device: torch.device, weights_only: bool) -> Any:
    def place(storage: Any, saved_on: str) -> Any:
        # What was kept on the CPU has to be there: a generator's state, Adam's step count.
        home = "cpu" if saved_on == "cpu" else str(device)
        return torch.serialization.default_restore_location(storage, home)

    if not _is_whole(file):
        raise Damaged(path)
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
        raise Damaged(path) from error
