"""The files, other than installed ones, that imports have read or looked for."""

import contextlib
import os
import sys
from os import stat  # by name, so that no spy stands in for it

_OF_KERNEL = ("/proc/", "/sys/", "/dev/")
_VERSION = ("st_mtime_ns", "st_size")


def _look(path: str, fields: tuple[str, ...]) -> list[int] | None:
    with contextlib.suppress(OSError, ValueError):
        status = stat(path)
        return [getattr(status, field) for field in fields]
    return None


class FilesSeen:
    def __init__(self) -> None:
        self._seen: dict[tuple[str, tuple[str, ...]], list[int] | None] = {}

    def note_read(self, path: object) -> None:
        self._note(path, _VERSION)

    def note_sought(self, path: object, *_: object, **__: object) -> None:
        self._note(path, ())

    def have_changed(self) -> bool:
        return any(_look(*key) != found for key, found in self._seen.items())

    def _note(self, path: object, fields: tuple[str, ...]) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            return
        name = os.fsdecode(path)
        if "-packages/" in name or "__pycache__" in name or name.startswith(_OF_KERNEL):
            return
        # Python lists the script's own folder, in which a run writes all the time.
        if (name := os.path.abspath(name)) not in sys.path and (name, fields) not in self._seen:
            self._seen[name, fields] = _look(name, fields)
