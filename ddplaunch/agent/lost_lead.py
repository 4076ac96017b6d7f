"""This module handles an agent's loss of the lead, which may mean that this node was cut off."""

import asyncio
import os
import signal
import time

from ddplaunch.agent.node_attempt import NodeAttempt
from ddplaunch.agent.signals import Signals
from ddplaunch.agent.supervisor import Supervisor
from ddplaunch.base.debug import ignoring
from ddplaunch.base.threads import in_thread
from ddplaunch.lead.attempt_state import REAP_S
from ddplaunch.plan.prepare import Setup
from ddplaunch.plan.requeue import RequeueFacts, decide
from ddplaunch.schedulers import requeue

_LEAD_TIME_S = 10
_TICK_S, _POLL_S = 0.1, 5


async def fence(attempt: NodeAttempt, supervisor: Supervisor) -> None:
    """Kill the ranks at once, because the lead is about to start them on another node."""
    attempt.stop(False, 0)
    await in_thread(lambda: supervisor.end_leftovers(lambda pid: False))


async def stop_ranks(attempt: NodeAttempt, signals: Signals, shutdown_s: float) -> None:
    """Stop the ranks without the lead's orders, and wait for them. Ctrl-C kills them at once."""
    attempt.stop(signal.SIGTERM not in signals.seen, shutdown_s)
    stops, give_up_at = len(signals.stops), time.monotonic() + shutdown_s + REAP_S
    while not attempt.done.done() and time.monotonic() < give_up_at:
        await asyncio.wait([attempt.done], timeout=_TICK_S)
        if signal.SIGINT in signals.stops[stops:]:
            attempt.stop(False, 0)


class LeadLossReporter:
    """The node that reports in place of a silent lead, where all nodes share one log."""

    def __init__(self, setup: Setup, signals: Signals, lead_host: str) -> None:
        self._host, self._allocation = setup.host, setup.launch.allocation
        self._recovery, self._signals, self._lead_host = setup.options.recovery, signals, lead_host
        self._log: str | None = None

    async def leave_lead_time(self) -> None:
        """Wait ten seconds, so that a lead that is still alive can report first."""
        await self._pause(_LEAD_TIME_S)

    async def is_sure(self) -> bool:
        """Tell whether the lead is really lost. If it were not, it would have dropped this node."""
        job = self._allocation.job
        return await in_thread(
            lambda: job.job_has_node(self._host) or job.has_lost(self._lead_host)
        )

    async def take_over(self, report: str, progressed: bool) -> None:
        """Write the report and end the job, if the batch script was lost with the lead.

        Its srun is gone too in that case, so nobody else writes to the log.
        """
        job = self._allocation.job
        self._log = await in_thread(lambda: job.log_of_lost_script(self._lead_host))
        if not self._log:
            return
        await in_thread(lambda: self._append(report))
        # At DOWN, Slurm requeues the job and sends us TERM; but under --no-kill it would run on.
        while not self._signals.stops:
            if await in_thread(self._is_left_running):
                await in_thread(lambda: self._end_job(progressed))
                return
            await self._pause(_POLL_S)

    def _is_left_running(self) -> bool:
        return bool(self._allocation.job.job_has_node(self._host, without=self._lead_host))

    def _end_job(self, progressed: bool) -> None:
        def say(text: str) -> None:
            self._append(f"ddplaunch: {text}")

        is_due = decide(RequeueFacts(signals=self._signals.stops, abandoned=True))
        if not is_due or requeue.carry_out(self._allocation, self._recovery, progressed, say):
            self._allocation.job.cancel()

    def _append(self, text: str) -> None:
        with ignoring(OSError):
            descriptor = os.open(self._log or "", os.O_WRONLY | os.O_APPEND)
            with open(descriptor, "w", errors="backslashreplace") as log:
                print(text, file=log)

    async def _pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until and not self._signals.stops:
            await asyncio.sleep(_TICK_S)
