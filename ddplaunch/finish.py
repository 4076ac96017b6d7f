"""The job's last word: its report, a requeue if the script asked for one, and the log's end."""

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence
from pathlib import Path

from ddplaunch.console import Console
from ddplaunch.options import Options
from ddplaunch.processes import INTERRUPT_SIGNALS, signal_name
from ddplaunch.runs import idle_requeues
from ddplaunch.runs.observer import OBSERVER
from ddplaunch.runs.report_json import amend_report
from ddplaunch.runs.result import RunResult
from ddplaunch.runs.text import describe_run
from ddplaunch.schedulers.base import Scheduler
from ddplaunch.signals import Signals
from ddplaunch.threads import in_thread

_FLUSH_S = 10  # before a requeue, which a blocked log must not hold up
_STATE_S = 2  # nor must a state folder that hangs
_TICK_S = 0.1


class Finish:
    def __init__(
        self, console: Console, signals: Signals, scheduler: Scheduler, options: Options
    ) -> None:
        """Made as the launch begins, which it tells the observer."""
        self._console, self._signals = console, signals
        self._scheduler, self._options = scheduler, options
        self.observer = OBSERVER.get()()
        self.observer.began(console.say)

    def report_paths(self, folder: Path | None = None) -> list[Path]:
        """In --log-dir, else in `folder`."""
        pattern, scheduler = self._options.log_dir, self._scheduler
        if not pattern:
            return [folder / "report.json"] if folder else []
        own = [f"report-{scheduler.run_id()}.json"] if scheduler.shares_folder(pattern) else []
        return [Path(scheduler.log_folder(pattern), name) for name in ("report.json", *own)]

    async def conclude(self, result: RunResult) -> RunResult:
        """Say how the run went, and requeue it if that is due."""
        console = self._console
        self.observer.ended(result)
        await self.observer.finish_warning()
        handed_over = console.hand_over(result.brief())
        if not handed_over:
            console.print(describe_run(result, self._scheduler.advice))
        terminated = result.terminated and not result.requeue
        if terminated and not handed_over and await in_thread(self._is_requeue_due):
            result = result._replace(requeue=True)
        flushed = await console.flush(_FLUSH_S if result.requeue else 1)
        if handed_over and (flushed or not result.requeue):
            return result
        if await self._is_going_nowhere(result):
            error = (
                f"not requeued: the job has made no progress in {idle_requeues.LIMIT} starts in a "
                "row. Check that it resumes from its checkpoints, and has the time to reach a step."
            )
            console.say(f"failed: {error}")
            return await self._amend(result._replace(requeue=False), result.status or 1, error)
        if not result.requeue:
            return result
        if status := await self._requeue(result.leave_out):
            return await self._amend(result, status, "it was not requeued. See the log for why.")
        self.observer.ended(result._replace(status=0))
        return result._replace(status=0)

    async def drain(self, result: RunResult) -> RunResult:
        """Wait for the log's reader, as python would. Only a signal sets that a deadline."""
        signals, console = self._signals, self._console
        stops, give_up_at = 0, math.inf
        while not await console.flush(_TICK_S):
            if len(signals.stops) > stops:
                give_up_at = time.monotonic() + (1 if stops else self._options.shutdown_timeout)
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

    def _is_requeue_due(self) -> bool:
        return self._scheduler.is_requeue_due("time-limit" in self._options.requeue_on)

    async def _is_going_nowhere(self, result: RunResult) -> bool:
        if not (self._options.requeue_on and self._scheduler.job_id and result.run_id):
            return False
        idle, requeues = result.requeue and not result.progressed, self._scheduler.requeues
        counting = in_thread(lambda: idle_requeues.count(result.run_id, requeues, idle))
        with contextlib.suppress(asyncio.TimeoutError):
            return await asyncio.wait_for(counting, _STATE_S) >= idle_requeues.LIMIT
        return False

    async def _requeue(self, leave_out: Sequence[str]) -> int:
        limit, say, seen = self._options.max_requeues, self._console.say, len(self._signals.seen)
        requeueing = asyncio.ensure_future(
            in_thread(lambda: self._scheduler.requeue(limit, say, leave_out))
        )
        while not (await asyncio.wait([requeueing], timeout=_TICK_S))[0]:
            for number in set(self._signals.seen[seen:]).intersection(INTERRUPT_SIGNALS):
                say(f"not requeued: {signal_name(number)} came first. Submit the job again.")
                return 128 + number
        return requeueing.result()

    async def _amend(self, result: RunResult, status: int, error: str) -> RunResult:
        def amend() -> None:
            for path in self.report_paths():
                with contextlib.suppress(OSError):
                    amend_report(path, result.run_id, status, error)

        self.observer.ended(result._replace(status=status, requeue=False, error=error))
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(in_thread(amend), _STATE_S)
        return result._replace(status=status)
