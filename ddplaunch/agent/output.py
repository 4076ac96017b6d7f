"""This module moves one process's output to the console and to its files, in whole lines."""

import asyncio
import fcntl
import os
import re
import termios
import tty
from collections.abc import Callable
from string import Template
from typing import NamedTuple

from ddplaunch.base.options import Logging
from ddplaunch.comms.console import Console, Sink
from ddplaunch.plan.rank_config import RankConfig

_READ_BYTES = 1 << 16
_LONGEST_LINE_BYTES = 4 << 20  # A longer line is passed on in parts, to bound our memory.
_TAIL_BYTES = 16 << 10
_PROMPT_S = 0.5
# torch looks up the name of each end of a store's connection, and warns where there is none.
_NAME_WARNING = re.compile(rb"\[W[^]\n]*\] \[c10d\] The hostname of the client socket cannot.*\n")
_READS_TO_CATCH_UP = 32  # This empties a pipe, but still ends if something keeps writing.


class Route(NamedTuple):
    """The destinations of one of a process's output streams."""

    shown: bool = True
    tag: bytes = b""
    logged: bool = False


def plan_routes(config: RankConfig, logging: Logging, role: str) -> dict[int, Route]:
    teed, redirected = (
        chosen.get(config.local_rank, chosen.get(None, ()))
        for chosen in (logging.tee, logging.redirects)
    )
    values = {"role_name": role, "rank": config.rank, "local_rank": config.local_rank}
    tag = Template(logging.tag_template or "[rank ${rank}] ").safe_substitute(values)
    selected = logging.local_ranks_filter is None or config.local_rank in logging.local_ranks_filter
    return {
        stream: Route(
            shown=selected and (stream in teed or stream not in redirected),
            tag=os.fsencode(tag) if logging.tag_output or stream in teed else b"",
            logged="log_dir" in logging.sources or stream in teed or stream in redirected,
        )
        for stream in (1, 2)
    }


class Output:
    """One process's output. A slow log holds up the process, as under python, but not the agent."""

    def __init__(self, console: Console, file: Sink | None = None, alone: bool = False) -> None:
        """Set up the output. If the process is `alone`, unfinished lines are shown at once."""
        self._console, self._file, self._alone = console, file, alone
        self._tail = b""  # the end of standard error
        self.bytes_read = 0
        self.on_stderr: Callable[[bytes], None] = lambda recent: None
        self._streams: list[_Stream] = []

    def open(self, routes: dict[int, Route]) -> tuple[int, int]:
        """Return the descriptors for the process's standard output and standard error."""
        writers = {}
        # One pipe keeps the two streams in order where they end in one place.
        for stream in (2,) if self._console.merged and routes[1] == routes[2] else (1, 2):
            terminal = routes[stream].shown and os.isatty(stream)
            reader, writers[stream] = _open_terminal(stream) if terminal else os.pipe()
            self.follow(reader, stream, routes[stream])
        return writers.get(1) or os.dup(writers[2]), writers[2]

    def follow(self, reader: int, stream: int, route: Route) -> None:
        file = self._file if route.logged else None

        def keep(data: bytes) -> None:
            self.bytes_read += len(data)
            if stream == 2:
                self.on_stderr(self._tail[self._tail.rfind(b"\n") + 1 :] + data)
                self._tail = (self._tail + data)[-_TAIL_BYTES:]
            if file and not file.loss:
                file.put(data)

        sinks = [self._console.sinks[stream]] if route.shown else []
        if file:
            sinks.append(file)
        self._streams.append(
            _Stream(reader, stream, route, self._console, sinks, keep, self._alone)
        )

    def log(self, text: str) -> None:
        if self._file:
            self._file.put(text.encode(errors="backslashreplace") + b"\n")

    def stderr_tail(self) -> str:
        """Return the end of what the process has written to standard error so far."""
        for stream in self._streams:
            stream.catch_up()
        return self._tail.decode(errors="replace")

    def close(self) -> None:
        """Pass on what has been written so far, and stop."""
        for stream in self._streams:
            stream.catch_up()
            stream.close()
        if self._file:
            self._file.close()


class _Stream:
    def __init__(
        self,
        reader: int,
        stream: int,
        route: Route,
        console: Console,
        sinks: list[Sink],
        keep: Callable[[bytes], None],
        alone: bool,
    ) -> None:
        self._reader, self._stream, self._route, self._console = reader, stream, route, console
        self._sinks, self._keep, self._alone = sinks, keep, alone
        self._terminal, self._closed = os.isatty(reader) or console.is_watched, False
        self._held, self._after_return = b"", False
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.Future[None] | None = None
        self._prompt_timer: asyncio.TimerHandle | None = None
        os.set_blocking(reader, False)
        self._loop.add_reader(reader, self._on_readable)

    def catch_up(self) -> None:
        for _ in range(_READS_TO_CATCH_UP):
            if self._closed or not self._read():
                return

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._show(len(self._held))
            self._loop.remove_reader(self._reader)
            os.close(self._reader)
            if self._pause:
                self._pause.cancel()

    def _on_readable(self) -> None:
        self._read()
        if any(sink.reader_left for sink in self._sinks):
            self.close()  # The process then gets a broken pipe, as it would under python.
        elif not self._closed and any(
            s.waiting_bytes > self._console.room_bytes for s in self._sinks
        ):
            self._loop.remove_reader(self._reader)
            self._pause = asyncio.ensure_future(self._resume())

    async def _resume(self) -> None:
        for sink in self._sinks:
            await self._console.await_room(sink)
        self._loop.add_reader(self._reader, self._on_readable)

    def _read(self) -> bool:
        """Read once and pass the data on. Return False if there was nothing to read."""
        try:
            data = os.read(self._reader, _READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:  # This is how a terminal says that its other end is closed.
            data = b""
        if not data:
            self.close()
            return False
        self._keep(data)
        if self._stream == 2 and b"[c10d]" in data:
            data = _NAME_WARNING.sub(b"", data)
        held = self._held = self._held + data
        end = held.rfind(b"\n") + 1
        # A carriage return marks a progress bar, which must draw before its line ends.
        at_once = self._alone or b"\r" in held[end:] or len(held) - end > _LONGEST_LINE_BYTES
        self._show(len(held) if at_once else end)
        if self._held and self._terminal:
            self._prompt_timer = self._loop.call_later(_PROMPT_S, self._show, len(self._held))
        return True

    def _show(self, end: int) -> None:
        if self._prompt_timer:
            self._prompt_timer.cancel()
        data, self._held, tag = self._held[:end], self._held[end:], self._route.tag
        if data and self._route.shown:
            starts_line = (
                self._after_return and data[:1] != b"\n"
            ) or not self._console.continues_line(self._stream, self)
            tagged = _tagged(data, tag, starts_line) if tag else data
            self._console.write(self._stream, tagged, writer=self)
            self._after_return = data.endswith(b"\r")


def _tagged(data: bytes, tag: bytes, at_line_start: bool) -> bytes:
    tagged = re.sub(rb"(?<=[\r\n])(?=[^\r\n])", lambda _: tag, data)
    return tag + tagged if at_line_start and data[:1] != b"\r" else tagged


def _open_terminal(like: int) -> tuple[int, int]:
    """Open a terminal of the same size as `like`, so that colours and progress bars stay on."""
    reader, writer = os.openpty()
    tty.setraw(writer)
    fcntl.ioctl(writer, termios.TIOCSWINSZ, fcntl.ioctl(like, termios.TIOCGWINSZ, bytes(8)))
    return reader, writer
