"""One rank's process, as its agent sees it: hear it, look at it, end it."""

import asyncio
import contextlib
import json
import os
import re
import signal
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ddplaunch.agent.output import Output
from ddplaunch.agent.rank_exit import RankExit, exit_of_code
from ddplaunch.lead.stack_groups import Frames, parse_dump
from ddplaunch.processes import STACK_SIGNAL
from ddplaunch.rendezvous.link import in_thread

_DUMP_BYTES = 1 << 18
_DUMP_TICK_S, _DUMP_TICKS = 0.03, 15


def _oom_kills() -> int:
    with contextlib.suppress(OSError):
        if match := re.search(r"(?m)^oom_kill (\d+)", Path("/proc/vmstat").read_text()):
            return int(match[1])
    return 0


class _Pipe:
    """Collects what a rank writes. `drain` takes in whatever is there right now."""

    def __init__(self, on_data: Callable[[bytes], None]) -> None:
        self._reader, self.writer = os.pipe()
        self._on_data = on_data
        os.set_blocking(self._reader, False)
        asyncio.get_running_loop().add_reader(self._reader, self.drain)

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self._reader, 1 << 16):
                self._on_data(data)
            asyncio.get_running_loop().remove_reader(self._reader)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._reader)
        os.close(self._reader)


class Rank:
    """One rank's process. It tells `on_ending` once how it ended, or twice if teardown failed."""

    def __init__(
        self,
        number: int,
        output: Output,
        teardown_s: float,
        on_ending: Callable[[RankExit], None],
        on_record: Callable[["Rank", Mapping[str, Any]], None],
    ) -> None:
        self.number, self.output = number, output
        self.pid: int | None = None
        self.ending: RankExit | None = None
        self.exited = asyncio.Event()
        self.overdue = False  # killed, as its teardown passed the deadline
        self._teardown_s, self._on_ending, self._on_record = teardown_s, on_ending, on_record
        self._signals_sent: list[int] = []
        self._unparsed = self._dump = b""
        self._oom_kills = _oom_kills()
        self._records, self._dumps = _Pipe(self._take_records), _Pipe(self._take_dump)
        self.pipes = (self._records.writer, self._dumps.writer)

    def started(self, pid: int) -> None:
        self.pid = pid
        for number in self._signals_sent:
            self.signal(number)

    def signal(self, number: int, whole_group: bool = True) -> None:
        if self.pid and not self.exited.is_set():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                (os.killpg if whole_group else os.kill)(self.pid, number)

    def end(self, number: int) -> None:
        """A death from now on is our doing, and never counts as a cause."""
        self._signals_sent.append(number)
        self.signal(number)

    async def stack(self) -> Frames:
        """Works for a rank that is stuck in C code, since the dump needs no interpreter lock."""
        self._dump = b""
        self.signal(STACK_SIGNAL, whole_group=False)
        for _ in range(_DUMP_TICKS):
            seen = self._dump
            await asyncio.sleep(_DUMP_TICK_S)
            if seen and seen == self._dump:
                break
        dump, self._dump = self._dump, b""
        return parse_dump(dump.decode(errors="replace"))

    def _take_dump(self, data: bytes) -> None:
        self._dump = (self._dump + data)[-_DUMP_BYTES:]

    def _take_records(self, data: bytes) -> None:
        *lines, self._unparsed = (self._unparsed + data).split(b"\n")
        for record in map(json.loads, lines):
            if record["kind"] == "leaving":
                asyncio.get_running_loop().call_later(self._teardown_s, self._end_overdue)
            elif "status" not in record:
                self._on_record(self, record)
            elif self.ending is None:
                ending = RankExit.of_record(self.number, record)
                # What a rank says after our TERM is its answer to that, not a cause.
                self._conclude(RankExit(self.number, "stopped") if self._signals_sent else ending)

    def _end_overdue(self) -> None:
        self.overdue = not self.exited.is_set()
        self.end(signal.SIGKILL)

    def _conclude(self, ending: RankExit) -> None:
        self.ending = ending
        self._on_ending(ending)

    async def died(self, code: int) -> None:
        self.pid = None
        self._records.drain()
        self._dumps.drain()
        ours = bool(self._signals_sent)
        if self.ending is None and ours:
            self._conclude(RankExit(self.number, "stopped"))
        elif self.ending is None or (code and not ours and self.ending.kind == "returned"):
            if code:
                await in_thread(self.output.catch_up)
            dump, tail = (text.decode(errors="replace") for text in (self._dump, self.output.tail))
            out_of_memory = _oom_kills() > self._oom_kills
            self._conclude(exit_of_code(self.number, code, dump, tail, out_of_memory))
        self.exited.set()

    def close(self) -> None:
        self._records.close()
        self._dumps.close()
