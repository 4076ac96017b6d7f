"""This module lets an agent hear from one rank's process, get its stack and end it."""

import asyncio
import contextlib
import os
import re
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from ddplaunch.agent import rank_exit
from ddplaunch.agent.output import Output
from ddplaunch.base import wire
from ddplaunch.base.debug import ignoring
from ddplaunch.base.processes import STACK_SIGNAL, live_descendants, send_signal
from ddplaunch.base.threads import in_thread
from ddplaunch.comms import control, protocol
from ddplaunch.comms.protocol import RankExit, RankStack
from ddplaunch.comms.stacks import WORKER_LOOP, is_ours, parse_dump, without_ours

_WORKER_S = 0.1
_DUMP_BYTES = 1 << 18
_ANSWER_S, _SLOW_ANSWER_S = 0.3, 1
_DUMP_TICK_S, _DUMP_TICKS = 0.03, 15


def _oom_kills() -> int:
    with ignoring(OSError):
        if match := re.search(r"(?m)^oom_kill (\d+)", Path("/proc/vmstat").read_text()):
            return int(match[1])
    return 0


class _Pipe:
    """A pipe that collects what a rank writes. `drain` reads whatever is there right now."""

    def __init__(self, on_data: Callable[[bytes], None]) -> None:
        self._reader, self.writer = os.pipe()
        self._on_data, self.bytes_read = on_data, 0
        os.set_blocking(self._reader, False)
        asyncio.get_running_loop().add_reader(self._reader, self.drain)

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):  # The pipe is empty for now.
            while data := os.read(self._reader, 1 << 16):
                self.bytes_read += len(data)
                self._on_data(data)
            asyncio.get_running_loop().remove_reader(self._reader)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._reader)
        os.close(self._reader)


class Rank:
    """One rank's process, as its agent sees it.

    It gives `on_news` its RankExit once, or twice if the script returned and the process then
    failed.
    """

    def __init__(
        self,
        number: int,
        output: Output,
        on_news: Callable[["Rank", object], None],
        planned_gpu: str | None,
    ) -> None:
        self.number, self.output = number, output
        self.pid: int | None = None
        self.exit: RankExit | None = None
        self.exited = asyncio.Event()
        self.reported_exit = False  # it has said how its script ended
        self.killed_because = ""
        self._on_news = on_news
        self._gpus = protocol.GpuUse([planned_gpu] if planned_gpu else [])
        self.in_teardown = False
        self._was_forced = False  # to give its stack, which can crash it
        self._leaving = False  # the script's exit handlers have run
        self._ended_by_us = self._denies_abort = False
        self._unsent_signals: list[int] = []
        self._monitor_thread: int | None = None
        self._answer: asyncio.Future[RankStack] | None = None
        self._decoder, self._dump = wire.Decoder(), b""
        self._oom_kills = _oom_kills()
        self._messages, self._dumps = _Pipe(self._take_messages), _Pipe(self._take_dump)
        from_agent, self._to_rank = os.pipe()
        os.set_blocking(self._to_rank, False)
        self.their_ends = (from_agent, self._messages.writer, self._dumps.writer)

    @property
    def is_busy(self) -> bool:
        """Tell whether the script, its threads or its exit handlers may still run."""
        return not self.exited.is_set() and not self._leaving

    @property
    def is_watched(self) -> bool:
        return self._monitor_thread is not None

    @property
    def has_failed(self) -> bool:
        return self.exit is not None and self.exit.kind not in ("returned", "stopped")

    def bytes_heard(self) -> int:
        return self.output.bytes_read + self._messages.bytes_read + self._dumps.bytes_read

    def started(self, pid: int) -> None:
        self.pid = pid
        for number in self._unsent_signals:
            self.end(number)

    def end(self, number: int | None) -> None:
        """Send the signal, if any. From now on the rank's death is our doing, and never a cause."""
        self._ended_by_us = True
        if number and self.pid:
            with ignoring(ProcessLookupError, PermissionError):
                # KILL spares the children until later, since some of them free shared memory.
                (os.kill if number == signal.SIGKILL else os.killpg)(self.pid, number)
                # A stopped process would not act on the signal.
                os.killpg(self.pid, signal.SIGCONT)
        elif number:
            self._unsent_signals.append(number)

    def kill(self, because: str = "") -> None:
        if not self.exited.is_set():
            self.killed_because = self.killed_because or because
            if not self.in_teardown and self.exit and self.exit.kind == "returned":
                self._conclude(self.exit._replace(cut_off=True))
            self.end(signal.SIGKILL)

    async def stack(self, by_force: bool = False) -> RankStack:
        """Ask the rank where it stands. The stack is empty if the rank gives no answer.

        `by_force` also gets it from a rank that holds the interpreter lock. That reads its frames
        while it runs, which is not safe, so it is only for an attempt that has failed.
        """
        stack = RankStack(self.number, ())
        if self.is_watched and self.is_busy:
            answer = await self._ask(_ANSWER_S if by_force else _SLOW_ANSWER_S)
            if by_force and not answer.done():
                stack = stack._replace(frames=await self._dump_stack(answer))
            if answer.done():
                stack = answer.result()
            # This is a second question, since the driver may block and never answer it.
            if by_force and stack.uses_gpu and (answer := await self._ask(_ANSWER_S, "gpu")).done():
                stack = stack._replace(gpu_is_idle=answer.result().gpu_is_idle)
        handling = rank_exit.error_behind(stack, self.exit, self.output.stderr_tail())
        return stack._replace(handling=handling)

    async def _ask(
        self, patience_s: float, about: Literal["gpu", "nccl"] | None = None
    ) -> "asyncio.Future[RankStack]":
        if not self._answer or self._answer.done():
            self._answer = asyncio.get_running_loop().create_future()
            if self.is_busy:
                with ignoring(OSError):
                    os.write(self._to_rank, wire.encode(protocol.WantStack(self.number, about)))
        answer = self._answer
        await asyncio.wait([answer], timeout=patience_s)
        return answer

    async def foresee_abort(self) -> None:
        """Report the abort that NCCL has announced, for which torch would wait 15 s more.

        The rank must confirm it, since the words may be another process's, or an old log's.
        """
        answer = await self._ask(_SLOW_ANSWER_S, "nccl")
        if not answer.done() or not answer.result().frames:
            return
        self._denies_abort = not answer.result().nccl_has_failed
        if not self._denies_abort:
            frames, tail = without_ours(answer.result().frames), self.output.stderr_tail()
            if not self.has_failed and not self._ended_by_us:
                self._conclude(rank_exit.exit_of_code(self.number, -signal.SIGABRT, frames, tail))

    async def _dump_stack(self, answer: "asyncio.Future[RankStack]") -> protocol.Frames:
        """Get the stack from faulthandler, signalling only the monitor thread to spare others.

        A signal to another thread could cut one of the script's calls short.
        """
        self._dump = b""
        if self.is_busy and self._monitor_thread:
            self._was_forced = True
            send_signal(self._monitor_thread, STACK_SIGNAL)
        for _ in range(_DUMP_TICKS):
            seen = self._dump
            await asyncio.wait([answer], timeout=_DUMP_TICK_S)
            if answer.done() or (seen and seen == self._dump):
                break
        dump, self._dump = self._dump.decode(errors="replace"), b""
        return parse_dump(dump)

    def _take_dump(self, data: bytes) -> None:
        self._dump = (self._dump + data)[-_DUMP_BYTES:]

    def _take_messages(self, data: bytes) -> None:
        for message in self._decoder.feed(data):
            match message:
                case RankExit():
                    self._take_exit(message)
                case RankStack(handling=handling):
                    self._answer_with(
                        message._replace(handling=handling and self._with_own_rank(handling))
                    )
                case protocol.GpuUse(names, found_only):
                    self._gpus = protocol.GpuUse(names or self._gpus.names, found_only)
                case protocol.NeverConnected(frames) if self.exit is None and not self._ended_by_us:
                    self._conclude(rank_exit.never_connected(self.number, frames))
                case protocol.Watching(thread):
                    self._monitor_thread = thread
                case protocol.Leaving(in_teardown):
                    self._leaving, self.in_teardown = True, in_teardown
                    self._on_news(self, message)
                case _:
                    self._on_news(self, message)

    def _answer_with(self, stack: RankStack) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_result(stack)

    def _with_own_rank(self, exit: RankExit) -> RankExit:
        return exit._replace(
            rank=self.number, pending=exit.pending and self._with_own_rank(exit.pending)
        )

    def _take_exit(self, exit: RankExit) -> None:
        self.reported_exit = True
        if self.exit is None and self._ended_by_us:  # Its answer to our TERM is not a cause.
            self._conclude(RankExit(self.number, "stopped"))
        elif self.exit is None:
            exit = self._with_own_rank(exit)
            self._conclude(rank_exit.in_light_of_output(exit, self.output.stderr_tail()))

    def _conclude(self, exit: RankExit) -> None:
        self.exit = exit = rank_exit.in_light_of_gpu(exit, self.output.stderr_tail(), self._gpus)
        self._on_news(self, exit)
        if exit.kind != "exit" and exit.detail:
            self.output.log(exit.detail)

    def died(self, code: int) -> None:
        if self.exited.is_set():
            return
        self.pid = None
        self._messages.drain()
        self._dumps.drain()
        # After a timeout the script runs on with wrong values, and may end before the abort comes.
        if not (code or self._denies_abort) and rank_exit.announces_abort(
            self.output.stderr_tail()
        ):
            code = -signal.SIGABRT
        is_bad_address = -code in (signal.SIGSEGV, signal.SIGBUS)
        if self._ended_by_us or (is_bad_address and self._was_forced):
            if self.exit is None:
                self._conclude(RankExit(self.number, "stopped"))
        elif self.exit is None or (code and self.exit.kind == "returned"):
            tail, out_of_memory = self.output.stderr_tail(), _oom_kills() > self._oom_kills
            dump = self._dump.decode(errors="replace")
            frames = rank_exit.last_frames(code, dump, tail)
            if is_bad_address and rank_exit.crashed_in_dump(dump, tail):
                code, frames = -signal.SIGTERM, ()  # The dump was for a TERM that was to kill it.
            self._conclude(rank_exit.exit_of_code(self.number, code, frames, tail, out_of_memory))
        self._answer_with(RankStack(self.number, ()))
        self.exited.set()

    def close(self) -> None:
        self._messages.close()
        self._dumps.close()
        os.close(self._to_rank)


async def with_worker(stack: RankStack, pid: int | None) -> RankStack:
    """Add a busy DataLoader worker's frames to the stack of a rank that waits for data."""
    files = [frame[0] for frame in stack.frames]
    if not pid or not any(file.endswith("/utils/data/dataloader.py") for file in files):
        return stack
    return stack._replace(frames=[*stack.frames, *await in_thread(lambda: _busy_worker(pid))])


def _busy_worker(rank_pid: int) -> protocol.Frames:
    for process in live_descendants(rank_pid):
        answer = control.ask(control.worker_socket(process.pid), protocol.WantStack(0), _WORKER_S)
        frames = answer.frames if isinstance(answer, RankStack) else []
        # A forked worker's stack begins with its parent's.
        starts = [
            n
            for n, (file, _, name) in enumerate(frames)
            if name == WORKER_LOOP and not is_ours(file)
        ]
        own = frames[starts[-1] :] if starts else []
        if len(own) > 1 and "/multiprocessing/" not in own[1][0]:
            return own
    return []
