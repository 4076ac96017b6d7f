"""Share the lead's address in a file, for members that cannot reach the lead by its name.

The lead writes the file only while it waits for somebody. It holds the lead's port and addresses; a
member that can reach none of them replaces these with its error.
"""

import concurrent.futures
import contextlib
import hashlib
import json
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ddplaunch.base.debug import ignoring
from ddplaunch.base.threads import in_background

Content = dict[str, Any]

DELAY_S = 0.3
_REMOVAL_S = 0.5  # the wait for its removal, which the thread then finishes alone
READING_S = 1  # for all members to see an error before the file goes


class AddressFile:
    """One launch's address file, kept in both the working folder and the home folder."""

    def __init__(self, identity: str, env: Mapping[str, str]) -> None:
        name = f".ddplaunch-{hashlib.sha256(os.fsencode(identity)).hexdigest()[:16]}"
        self._paths = [Path(folder, name) for folder in (".", env.get("HOME", "."))]

    @contextlib.contextmanager
    def left(self, **content: object) -> Iterator[None]:
        """Keep the file in place during the block, from a thread, as a file server may hang."""
        done = threading.Event()

        def keep() -> None:
            self._write(content, "w")
            done.wait()
            for path in self._paths:
                with ignoring(OSError):
                    path.unlink()

        keeping = in_background(keep)
        try:
            yield
        finally:
            done.set()
            concurrent.futures.wait([keeping], _REMOVAL_S)

    def _write(self, content: Content, mode: str) -> None:
        for path in self._paths:
            with ignoring(OSError), open(path, mode) as file:
                json.dump(content, file)
                file.truncate()

    def answer(self, error: str) -> None:
        """Replace the content with an error. Never create the file, as nobody would remove it."""
        self._write({"error": error}, "r+")

    def read(self) -> Content:
        content: Content = {}
        for path in self._paths:
            with ignoring(OSError, ValueError, TypeError):
                os.close(os.open(path.parent, os.O_RDONLY))  # NFS then forgets a failed look-up.
                content |= json.loads(path.read_bytes())
        return content
