"""Move one process's output to the console and to its files, in whole lines."""

import contextlib
import os
import re
import select
import threading
from typing import BinaryIO, NamedTuple

from ddplaunch.console import Console
from ddplaunch.options import Options
from ddplaunch.plan.rank_config import RankConfig

_READ_BYTES = 1 << 16
_LONGEST_LINE_BYTES = 4 << 20  # a longer one is passed on in parts, to bound our memory
_TAIL_BYTES = 16 << 10
_PROMPT_MS = 500
_CATCH_UP_S = 0.1


class Route(NamedTuple):
    """Where one of a process's streams goes."""

    shown: bool = True
    tag: bytes = b""
    logged: bool = False


def plan_routes(config: RankConfig, options: Options) -> dict[int, Route]:
    teed, redirected = (
        chosen.get(config.local_rank, chosen.get(None, ()))
        for chosen in (options.tee, options.redirects)
    )
    selected = options.local_ranks_filter is None or config.local_rank in options.local_ranks_filter
    return {
        stream: Route(
            shown=selected and (stream in teed or stream not in redirected),
            tag=b"[rank %d] " % config.rank if options.tag_output or stream in teed else b"",
            logged="log_dir" in options.sources or stream in (*teed, *redirected),
        )
        for stream in (1, 2)
    }


class Output:
    """Threads do the moving, so that a slow reader holds up the writer but never the agent."""

    def __init__(self, console: Console, file: BinaryIO | None = None, alone: bool = False) -> None:
        """A process that is `alone` has no lines to keep apart, so its prompts show at once."""
        self.tail = b""  # of standard error
        self._console, self._file, self._alone = console, file, alone
        self._finish_reader, self._finish_writer = os.pipe()
        self._threads: list[threading.Thread] = []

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
        work = (reader, stream, route, os.isatty(reader))
        self._threads.append(threading.Thread(target=self._move, args=work, daemon=True))
        self._threads[-1].start()

    def log(self, text: str) -> None:
        self._keep(text.encode(errors="backslashreplace") + b"\n", 1, Route(logged=True))

    def catch_up(self) -> None:
        """Give `tail` a moment to take in a dead process's last words."""
        self._threads[-1].join(_CATCH_UP_S)

    def finish(self) -> None:
        """Pass on what has been written so far, and stop."""
        os.close(self._finish_writer)
        for thread in self._threads:
            thread.join()
        os.close(self._finish_reader)
        if self._file:
            self._file.close()

    def _move(self, reader: int, stream: int, route: Route, terminal: bool) -> None:
        poll = select.poll()
        poll.register(reader, select.POLLIN)
        poll.register(self._finish_reader, select.POLLIN)
        held, at_line_start = b"", True

        def show(data: bytes) -> None:
            nonlocal at_line_start
            if data and route.shown:
                tagged = _tagged(data, route.tag, at_line_start) if route.tag else data
                self._console.write(stream, tagged, writer=reader)
                at_line_start = data.endswith(b"\n")

        # If our own reader has left, closing the pipe tells the process, as it would under python.
        with contextlib.suppress(OSError), open(reader, "rb", buffering=0) as source:
            while True:
                ready = dict(poll.poll(_PROMPT_MS if held and terminal else None))
                if not ready:
                    show(held)
                    held = b""
                    continue
                if reader not in ready or not (data := _read(source)):
                    break
                self._keep(data, stream, route)
                held += data
                end = held.rfind(b"\n") + 1
                # A carriage return marks a progress bar, which must draw before its line ends.
                if self._alone or b"\r" in held[end:] or len(held) - end > _LONGEST_LINE_BYTES:
                    end = len(held)
                show(held[:end])
                held = held[end:]
            show(held)

    def _keep(self, data: bytes, stream: int, route: Route) -> None:
        if stream == 2:
            self.tail = (self.tail + data)[-_TAIL_BYTES:]
        if self._file and route.logged:
            try:
                self._file.write(data)
            except OSError as error:  # a full disk must not end the training
                self._console.say(f"warning: {self._file.name} ends here: {error.strerror}")
                self._file = None


def _read(source: BinaryIO) -> bytes:
    try:
        return source.read(_READ_BYTES)
    except OSError:  # how a terminal says that its other end is closed
        return b""


def _tagged(data: bytes, tag: bytes, at_line_start: bool) -> bytes:
    tagged = re.sub(rb"(?<=[\r\n])(?=[^\r\n])", tag, data)
    return tag + tagged if at_line_start and data[:1] != b"\r" else tagged


def _open_terminal(like: int) -> tuple[int, int]:
    """A terminal of the same size, so that colours and progress bars stay on."""
    import fcntl
    import termios
    import tty

    reader, writer = os.openpty()
    tty.setraw(writer)
    fcntl.ioctl(writer, termios.TIOCSWINSZ, fcntl.ioctl(like, termios.TIOCGWINSZ, bytes(8)))
    return reader, writer
