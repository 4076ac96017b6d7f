"""This process's two output streams, shared by many writers without tearing their lines."""

import contextlib
import os
import select
import threading
from collections.abc import Hashable

from ddplaunch import long_lines
from ddplaunch.runs.result import RunResult


class Console:
    def __init__(self, frame_tag: bytes | None = None) -> None:
        """With `frame_tag`, our output goes through srun to a shell that joins it up again."""
        self.merged = os.path.sameopenfile(1, 2)
        self._frame_tag = frame_tag
        self._locks = {1: threading.Lock(), 2: threading.Lock()}
        self._mid_line: dict[int, Hashable] = {}  # by file, the writer whose line is unfinished

    def write(self, stream: int, data: bytes, writer: Hashable = "ddplaunch") -> None:
        if not data:
            return
        file = 1 if self.merged else stream
        with self._locks[file]:
            continues = file in self._mid_line
            if self._mid_line.pop(file, writer) != writer:
                data = b"\n" + data
            if not data.endswith(b"\n"):
                self._mid_line[file] = writer
            if self._frame_tag and (continues or not long_lines.passes_whole(data)):
                data = long_lines.pack(data, self._frame_tag)
            _write_all(stream, data)

    def print(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self.write(2, text.encode(errors="backslashreplace") + b"\n")

    def say(self, text: str) -> None:
        self.print(f"ddplaunch: {text}")

    def announce(self) -> None:
        """An empty frame tells the shell that signals no longer kill the agents."""
        if self._frame_tag:
            _write_all(2, long_lines.pack(b"", self._frame_tag))

    def hand_over(self, outcome: RunResult) -> bool:
        """Leave the last word to the shell that started this step, if there is one."""
        if self._frame_tag:
            with self._locks[1 if self.merged else 2], contextlib.suppress(OSError):
                _write_all(2, long_lines.pack_outcome(outcome, self._frame_tag))
        return self._frame_tag is not None


def _write_all(descriptor: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(descriptor, view) :]
        except BlockingIOError:  # whoever shares the file may have made it non-blocking
            select.select([], [descriptor], [])
