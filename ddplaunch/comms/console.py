"""Write this process's output for many writers, without blocking or mixing their lines.

Each file is written from a thread, so that a stalled reader or file server blocks nothing else.
"""

import asyncio
import errno
import functools
import os
import select
import stat
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ddplaunch.base.processes import FRAMES_VARIABLE, TERMINAL_VARIABLE
from ddplaunch.comms import framing
from ddplaunch.report.result import NodesLost, RunResult

_NO_READER = (errno.EPIPE, errno.ECONNRESET)
_ROOM_BYTES, _MORE_ROOM_BYTES = 1 << 20, 64 << 20
_NAMES = {1: "standard output", 2: "standard error"}


class Sink:
    def __init__(self, target: int | Path, on_loss: Callable[[OSError], None]) -> None:
        """Start the thread. It calls `on_loss` once if data that matters cannot be written."""
        self.waiting_bytes = 0
        self.loss: OSError | None = None
        self.reader_left = False
        self._descriptor, self._on_loss = -1, on_loss
        self._no_reader: tuple[int, ...] = _NO_READER
        self._queue: deque[tuple[bytes, bool] | None] = deque()
        self._waiters: list[tuple[int, Future[None]]] = []
        self._changed = threading.Condition()
        threading.Thread(target=self._write_queued, args=[target], daemon=True).start()

    def put(self, data: bytes, report_if_lost: bool = True) -> None:
        with self._changed:
            self._queue.append((data, report_if_lost))
            self.waiting_bytes += len(data)
            self._changed.notify()

    def close(self) -> None:
        """Close the file once all queued data is written."""
        with self._changed:
            self._queue.append(None)
            self._changed.notify()

    async def drained(self, down_to_bytes: int = 0) -> None:
        with self._changed:
            if self.waiting_bytes <= down_to_bytes:
                return
            future: Future[None] = Future()
            self._waiters.append((down_to_bytes, future))
        await asyncio.wrap_future(future)

    def _open(self, target: int | Path) -> None:
        if isinstance(target, Path):
            target.parent.mkdir(parents=True, exist_ok=True)
            target = os.open(target, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        self._descriptor = target
        if os.isatty(target):
            self._no_reader += (errno.EIO,)

    def _write_queued(self, target: int | Path) -> None:
        try:
            self._open(target)
        except OSError as error:
            self._lose(error)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                item = self._queue.popleft()
            if item is None:
                break
            self._write(*item)
            with self._changed:
                self.waiting_bytes -= len(item[0])
                due = [each for each in self._waiters if self.waiting_bytes <= each[0]]
                self._waiters = [each for each in self._waiters if each not in due]
            for _, future in due:
                if future.set_running_or_notify_cancel():
                    future.set_result(None)
        try:
            os.close(self._descriptor)
        except OSError as error:  # NFS may report a full disk only now.
            self._lose(error)

    def _write(self, data: bytes, report_if_lost: bool) -> None:
        view = memoryview(data)
        while view:
            try:
                view = view[os.write(self._descriptor, view) :]
            except BlockingIOError:  # Whoever shares the file may have made it non-blocking.
                select.select([], [self._descriptor], [])
            except OSError as error:
                self.reader_left |= error.errno in self._no_reader
                if report_if_lost:
                    self._lose(error)
                return

    def _lose(self, error: OSError) -> None:
        if not self.loss:
            self.loss = error
            self._on_loss(error)


class Console:
    """This process's standard output and error, which the launcher and its ranks share."""

    def __init__(self, env: Mapping[str, str], node: int = 0) -> None:
        """Open the streams. If the outer launcher reads them, `node` tells it who is writing."""
        mark = env.get(FRAMES_VARIABLE)
        self._frame_tag = framing.make_tag(mark, node) if mark else None
        self.is_watched = TERMINAL_VARIABLE in env  # The output reaches a terminal through srun.
        self.merged = os.path.sameopenfile(1, 2)
        self.room_bytes = _ROOM_BYTES  # Writers wait once a file has this much queued.
        self._more_room = asyncio.Event()
        self.sinks = {1: Sink(1, functools.partial(self._on_loss, 1))}
        self.sinks[2] = (
            self.sinks[1] if self.merged else Sink(2, functools.partial(self._on_loss, 2))
        )
        self._files: weakref.WeakSet[Sink] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._mid_line: dict[Sink, Hashable] = {}  # the writer whose line is unfinished

    def write(
        self, stream: int, data: bytes, writer: Hashable, report_if_lost: bool = True
    ) -> None:
        if not data:
            return
        sink = self.sinks[stream]
        with self._lock:
            continues = sink in self._mid_line
            if self._mid_line.pop(sink, writer) != writer:
                data = b"\n" + data
            if not data.endswith(b"\n"):
                self._mid_line[sink] = writer
            if self._frame_tag and (continues or not framing.passes_whole(data)):
                data = framing.pack(data, self._frame_tag)
            sink.put(data, report_if_lost)

    def continues_line(self, stream: int, writer: Hashable) -> bool:
        return self._mid_line.get(self.sinks[stream]) is writer

    def print(self, text: str) -> None:
        if text:
            self.write(
                2, text.encode(errors="backslashreplace") + b"\n", self, report_if_lost=False
            )

    def say(self, text: str) -> None:
        self.print(f"ddplaunch: {text}")

    @property
    def is_read_by_us(self) -> bool:
        return self._frame_tag is not None

    def when_reader_leaves(self, callback: Callable[[], None]) -> None:
        """Call `callback` once standard error's pipe breaks, which makes it count as readable."""
        loop = asyncio.get_running_loop()

        def once() -> None:
            loop.remove_reader(2)
            callback()

        if stat.S_ISFIFO(os.fstat(2).st_mode):
            loop.add_reader(2, once)

    def announce(self) -> None:
        """Send an empty frame, to tell the outer launcher that signals no longer kill agents."""
        if self._frame_tag:
            self.sinks[2].put(framing.pack(b"", self._frame_tag), report_if_lost=False)

    def hand_over(self, result: RunResult | NodesLost) -> bool:
        """Pass the result to the outer launcher to report. Return False if there is none."""
        if self._frame_tag:
            self.sinks[2].put(framing.pack_result(result, self._frame_tag), report_if_lost=False)
        return self.is_read_by_us

    def open_file(self, path: Path) -> Sink:
        """Open a rank's own log. A disk that is full, or hangs, must not end the training."""
        file = Sink(path, lambda e: self.say(f"warning: cannot write {path}: {e.strerror}"))
        self._files.add(file)
        return file

    def make_room(self) -> None:
        """Allow more queued output, so that a rank that must save now is not stuck in a print."""
        self.room_bytes = _MORE_ROOM_BYTES
        self._more_room.set()

    async def await_room(self, sink: Sink) -> None:
        while sink.waiting_bytes > self.room_bytes:
            tasks: list[asyncio.Future[Any]] = []
            tasks.append(asyncio.ensure_future(sink.drained(self.room_bytes // 2)))
            if not self._more_room.is_set():
                tasks.append(asyncio.ensure_future(self._more_room.wait()))
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()

    async def flush(self, patience_s: float) -> bool:
        """Wait for all queued output, and return whether it was written in time."""

        async def drained() -> None:
            for sink in (*self._files, *self.sinks.values()):
                await sink.drained()

        try:
            await asyncio.wait_for(drained(), patience_s)
        except asyncio.TimeoutError:
            return False
        return True

    @property
    def loss(self) -> str | None:
        """Return why some of the ranks' output is missing, unless its reader had simply left."""
        for stream, sink in self.sinks.items():
            if sink.loss and not sink.reader_left:
                return f"{_NAMES[stream]} on {os.uname().nodename}: {sink.loss.strerror}"
        return None

    def _on_loss(self, stream: int, error: OSError) -> None:
        if not self.sinks[stream].reader_left:
            self.say(f"warning: cannot write {_NAMES[stream]}: {error.strerror}; the job goes on")
