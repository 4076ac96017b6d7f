"""Write a file from a thread, so that a stalled reader or file server blocks nothing else."""

import asyncio
import errno
import os
import select
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

_NO_READER = (errno.EPIPE, errno.ECONNRESET)


class Sink:
    """A file with a queue of data, which its own thread writes."""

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
