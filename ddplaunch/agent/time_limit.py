"""This module watches the job's time limit, in the launch's outermost process."""

import asyncio
from collections.abc import Awaitable, Callable, Collection

from ddplaunch.base.threads import in_thread
from ddplaunch.comms import protocol
from ddplaunch.schedulers.interface import JobControl, WarningPlan

_RESERVED_S = 15  # of the job's time, in which the ranks answer TERM and we requeue
_SETTLE_S = 2  # A launch that is over by then asks nothing.
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 5, 600


class Clock:
    def __init__(
        self,
        job: JobControl,
        requeue_on: Collection[str],
        tell: Callable[[protocol.OwnWarning | protocol.OutOfTime], Awaitable[object]],
    ) -> None:
        """Start the clock. `tell` hands a request to an agent, which answers if it has taken it."""
        self._job, self._tell, self._stops_ranks = job, tell, "time-limit" in requeue_on
        self._look_now = asyncio.Event()
        self._running = asyncio.ensure_future(self._run())

    def look_now(self) -> None:
        """Ask for the time again, as after a signal."""
        self._look_now.set()

    def stop(self) -> None:
        self._running.cancel()

    async def _run(self) -> None:
        await self._pause(_SETTLE_S)
        while (left_s := await in_thread(self._job.seconds_left)) is None:
            await self._pause(_LONGEST_PAUSE_S)
        plan = await in_thread(self._job.plan_warning)
        warn_s, stop_s = _times(plan, left_s)
        due: list[tuple[float, protocol.OwnWarning | protocol.OutOfTime]] = []
        due += [(warn_s, protocol.OwnWarning(plan.number))] if plan.ahead_s > 0 else []
        due += [(stop_s, protocol.OutOfTime())] if self._stops_ranks else []
        while due:
            due = [each for each in due if left_s > each[0] + 1 or not await self._tell(each[1])]
            # The limit may be changed, so we ask again, and more often towards the end.
            next_s = min((left_s - at_s for at_s, _ in due if left_s > at_s + 1), default=left_s)
            pause_s = min(max(next_s / 10, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
            await self._pause(max(min(pause_s, next_s), 1))
            left_s = await in_thread(self._job.seconds_left) or left_s - pause_s

    async def _pause(self, seconds: float) -> None:
        # Before Python 3.12, wait_for drops a cancellation that comes together with the event.
        timer = asyncio.get_running_loop().call_later(seconds, self._look_now.set)
        await self._look_now.wait()
        timer.cancel()
        self._look_now.clear()


def _times(plan: WarningPlan, left_s: float) -> tuple[float, float]:
    """Return how long before the limit to warn the ranks, and to stop them for a requeue."""
    if not plan.cut_s:
        return plan.ahead_s, _RESERVED_S
    # A short job trains for half of the time that it can count on.
    half_s = (left_s + max(plan.cut_s - 30, 0)) / 2
    warn_s = min(plan.cut_s + plan.ahead_s, half_s)
    return warn_s, min(plan.cut_s + _RESERVED_S, warn_s) if plan.number else _RESERVED_S
