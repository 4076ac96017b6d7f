"""This module ends a job: it reports the result, requeues if that is due, and flushes the log."""

import asyncio
import functools
import math
import shutil
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from ddplaunch.agent.signals import Signals
from ddplaunch.base.debug import ignoring
from ddplaunch.base.options import Recovery
from ddplaunch.base.processes import INTERRUPT_SIGNALS, signal_name
from ddplaunch.base.threads import in_thread
from ddplaunch.comms.console import Console
from ddplaunch.comms.protocol import RemoveOnSuccess
from ddplaunch.plan.requeue import RequeueFacts, decide
from ddplaunch.report.report_json import amend_report
from ddplaunch.report.result import Observer, RunResult
from ddplaunch.report.text import describe_run
from ddplaunch.schedulers import requeue
from ddplaunch.schedulers.interface import Allocation

_FLUSH_S = 10  # before a requeue, which a blocked log must not hold up
_AMEND_S = 2  # for report.json, on a file server that may hang
_REMOVE_S = 60
_TICK_S = 0.1


async def remove_saves(listed: Sequence[RemoveOnSuccess]) -> None:
    """Remove what ranks have written only so that the run could resume."""

    def remove(paths: Sequence[str], shared: str) -> None:
        for path in map(Path, paths):
            with ignoring(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            with ignoring(OSError):
                path.parent.rmdir()  # This fails while another run keeps something there.
        if not list(Path(shared).glob("*.json")):
            shutil.rmtree(shared, ignore_errors=True)

    for each in listed:
        with ignoring(asyncio.TimeoutError):
            await asyncio.wait_for(in_thread(functools.partial(remove, *each)), _REMOVE_S)


class Finish:
    """The last steps of a launch, which an agent and the outer launcher share."""

    def __init__(
        self,
        console: Console,
        signals: Signals,
        allocation: Allocation,
        recovery: Recovery,
        log_dir: str | None,
        observer: Observer,
    ) -> None:
        """Tell the observer that the launch has begun, and keep what its end will need."""
        self._console, self._signals = console, signals
        self._allocation, self._recovery, self._log_dir = allocation, recovery, log_dir
        self.observer = observer
        self.observer.began(console.say)

    def report_paths(self, folder: Path | None = None) -> list[Path]:
        """Return the paths for the JSON report, which are in --log-dir, or else in `folder`."""
        pattern, allocation = self._log_dir, self._allocation
        if not pattern:
            return [folder / "report.json"] if folder else []
        own = [f"report-{allocation.run_id()}.json"] if allocation.shares_folder(pattern) else []
        return [Path(allocation.log_folder(pattern), name) for name in ("report.json", *own)]

    async def conclude(self, result: RunResult) -> RunResult:
        """Say how the run went, and requeue it if that is due."""
        console = self._console
        self.observer.ended(result)
        await in_thread(self.observer.finish_warning)
        handed_over = console.hand_over(result.brief())
        if not handed_over:
            console.print(describe_run(result, self._allocation.advice))
        if result.terminated and not result.requeue and not handed_over:
            ending = await in_thread(self._allocation.job.why_ending)
            facts = RequeueFacts(self._recovery.requeue_on, signals=[signal.SIGTERM], ending=ending)
            result = result._replace(requeue=bool(decide(facts)))
        flushed = await console.flush(_FLUSH_S if result.requeue else 1)
        if handed_over and (flushed or not result.requeue):
            return result
        if not result.requeue:
            await in_thread(
                lambda: requeue.count_idle_starts(self._allocation, self._recovery, idle=False)
            )
            return result
        if refusal := await self._requeue(result):
            status, error = refusal
            return await self._amend(result._replace(requeue=False), status, error)
        self.observer.ended(result._replace(status=0))
        return result._replace(status=0)

    async def drain(self, result: RunResult) -> RunResult:
        """Wait for the log's reader, as python would. There is a deadline only after a signal."""
        signals, console = self._signals, self._console
        stops, give_up_at = 0, math.inf
        while not await console.flush(_TICK_S):
            if len(signals.stops) > stops:
                give_up_at = time.monotonic() + (1 if stops else self._recovery.shutdown_timeout)
                stops = len(signals.stops)
            if time.monotonic() > give_up_at:
                if result.status or result.requeue:
                    return result
                number = signals.stops[-1]
                error = f"{signal_name(number)} cut the log short. Check what reads it."
                return await self._amend(result, 128 + number, error)
        if console.loss and not result.status and not result.requeue:
            error = f"output was lost, writing to {console.loss}. Make room, or send it elsewhere."
            console.say(f"error: {error}")
            await console.flush(1)
            return await self._amend(result, 1, error)
        return result

    async def _requeue(self, result: RunResult) -> requeue.Refusal | None:
        def carry_out() -> requeue.Refusal | None:
            return requeue.carry_out(
                self._allocation, self._recovery, result.progressed, say, result.leave_out
            )

        say, seen = self._console.say, len(self._signals.seen)
        requeueing = asyncio.ensure_future(in_thread(carry_out))
        while not (await asyncio.wait([requeueing], timeout=_TICK_S))[0]:
            for number in set(self._signals.seen[seen:]).intersection(INTERRUPT_SIGNALS):
                error = f"not requeued: {signal_name(number)} came first. Submit the job again."
                say(error)
                return requeue.Refusal(128 + number, error)
        return requeueing.result()

    async def _amend(self, result: RunResult, status: int, error: str) -> RunResult:
        def amend() -> None:
            for path in self.report_paths():
                with ignoring(OSError):
                    amend_report(path, result.run_id, status, error)

        self.observer.ended(result._replace(status=status, requeue=False, error=error))
        with ignoring(asyncio.TimeoutError):
            await asyncio.wait_for(in_thread(amend), _AMEND_S)
        return result._replace(status=status)
