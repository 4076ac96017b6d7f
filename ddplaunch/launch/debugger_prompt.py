"""This module lets a user edit lines at a remote rank's `(Pdb)`, whose input is only a pipe."""

import asyncio
import os
import sys
import termios
from typing import IO

from ddplaunch.base.debug import ignoring
from ddplaunch.base.threads import in_thread

_PROMPTS = (b"(Pdb) ", b"(Pdb++) ", b"ipdb> ")


def _is_in_foreground() -> bool:
    with ignoring(OSError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return False


class DebuggerPrompt:
    """This copies the terminal's input to `pipe`, through readline while a prompt is shown."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe, self._loop = pipe, asyncio.get_running_loop()
        self._settings = termios.tcgetattr(0)
        self._reading: asyncio.Future[None] | None = None
        self._loop.add_reader(0, self._copy)

    @property
    def is_shown(self) -> bool:
        return bool(self._reading and not self._reading.done())

    def note_output(self, data: bytes) -> None:
        is_open = not (self.is_shown or self._pipe.closed)
        if data.endswith(_PROMPTS) and is_open and _is_in_foreground():
            self._loop.remove_reader(0)
            self._reading = asyncio.ensure_future(self._edit_line())

    def close(self) -> None:
        self._loop.remove_reader(0)
        if self.is_shown:
            with ignoring(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, self._settings)

    def _copy(self) -> None:
        if _is_in_foreground():  # In the background, a read would stop us.
            self._send(os.read(0, 4096))
        else:
            self._loop.remove_reader(0)

    async def _edit_line(self) -> None:
        with ignoring(ImportError):
            import readline  # noqa: F401 (`input` uses it once it is loaded)
        line = "EOF"  # So pdb takes Ctrl-D.
        with ignoring(EOFError):
            line = await in_thread(input)
        self._loop.add_reader(0, self._copy)
        self._send(f"{line}\n".encode(sys.stdin.encoding, "surrogateescape"))

    def _send(self, data: bytes) -> None:
        with ignoring(OSError):
            os.write(self._pipe.fileno(), data)
        if not data:
            self._loop.remove_reader(0)
            self._pipe.close()
