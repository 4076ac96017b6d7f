"""This module has what every agent does: take signals, join the rendezvous, and report."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any

from ddplaunch.agent.finish import Finish
from ddplaunch.agent.siblings import claim_task
from ddplaunch.agent.signals import Signals
from ddplaunch.agent.time_limit import Clock
from ddplaunch.base.errors import LaunchError
from ddplaunch.base.processes import OUTER_VARIABLE, WARNING_SIGNALS, signal_name
from ddplaunch.base.threads import in_thread
from ddplaunch.comms import control, protocol
from ddplaunch.comms.console import Console
from ddplaunch.comms.rendezvous.join import Meeting, attend
from ddplaunch.comms.rendezvous.link import Link
from ddplaunch.comms.rendezvous.member import describe_member
from ddplaunch.plan.prepare import Setup
from ddplaunch.report.result import Observer, RunResult
from ddplaunch.report.text import describe_run


def spread_error(setup: Setup, observer: Observer) -> RunResult:
    """Tell the other members that this one cannot run, so that they do not wait for it."""
    return asyncio.run(Participant(setup, observer).spread_error())


class Participant:
    def __init__(self, setup: Setup, observer: Observer) -> None:
        self._setup, self._console = setup, Console(setup.env, setup.launch.writer)
        self._signals = Signals(self._on_signal)
        recovery, log_dir = setup.options.recovery, setup.options.logging.log_dir
        self._finish = Finish(
            self._console, self._signals, setup.launch.allocation, recovery, log_dir, observer
        )
        self._attending: asyncio.Future[Meeting] | None = None
        self._link: Link | None = None
        self._clock: Clock | None = None
        self._tasks: set[asyncio.Future[Any]] = set()

    async def spread_error(self) -> RunResult:
        problem, shares_log = self._setup.problem, self._setup.launch.shares_log
        assert problem
        result = RunResult.of_error(problem)
        with self._signals:
            if not shares_log:  # Somebody is watching this host's own terminal.
                await self._finish.conclude(result)
            shared = await self._meet()
            if shares_log and isinstance(shared, RunResult):
                await self._finish.conclude(shared)
            return await self._finish.drain(result)

    async def _listen(self) -> str | None:
        """Open the control socket, and return its name."""
        launch, mark = self._setup.launch, self._setup.env.get(OUTER_VARIABLE, "")
        if mark and not launch.task:  # A container's runtime may outlive the outer launcher.
            self._console.when_reader_leaves(lambda: self._signals.take(signal.SIGHUP))
        return await control.serve(launch.allocation.job_id, mark, self._answer)

    async def _answer(self, request: object, pid: int) -> object:
        """Answer a request that has come through the control socket."""
        raise NotImplementedError

    def _start_clock(self) -> None:
        """Watch the time limit, unless an outer launcher does."""
        setup, allocation = self._setup, self._setup.launch.allocation
        if allocation.job_id and OUTER_VARIABLE not in setup.env:
            requeue_on = setup.options.recovery.requeue_on
            self._clock = Clock(allocation.job, requeue_on, lambda asked: self._answer(asked, 0))

    def _repeat(self, result: RunResult) -> RunResult:
        """Report the lead's result on a host that has a log of its own."""
        launch = self._setup.launch
        if not launch.shares_log and not self._console.hand_over(result):
            self._console.print(describe_run(result, launch.allocation.advice))
        return result

    def _start(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Future[Any]":
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _meet(self, again_s: float = 0) -> Meeting | RunResult:
        """Join the rendezvous. `again_s` is the time to join a run that has lost this host."""
        setup, self._link, again = self._setup, None, bool(again_s)
        if again:
            network = setup.options.network._replace(join_timeout=again_s)
            setup = setup._replace(options=setup.options._replace(network=network))
        try:
            claim_task(setup.launch)
            self._attending = asyncio.ensure_future(self._attend(setup, again))
            if self._signals.stops:
                self._attending.cancel()
            meeting = await self._attending
        except LaunchError as error:
            return RunResult.of_error(error)
        except asyncio.CancelledError:
            number = self._signals.stops[-1]
            error_text = f"{signal_name(number)} ended the rendezvous on {setup.host}. Start again."
            return RunResult(128 + number, error=error_text)
        self._link = meeting.link
        for number in set(self._signals.seen):
            self._link.send(protocol.Signalled(number))
        return meeting

    async def _attend(self, setup: Setup, again: bool) -> Meeting:
        me = await in_thread(lambda: describe_member(setup))  # It reads files, and may ask DNS.
        return await attend(setup, me, self._console.say, may_lead=not again)

    def _on_signal(self, number: int, again: bool) -> None:
        if self._clock:
            self._clock.look_now()
        if self._link:
            self._link.send(protocol.Signalled(number, again))
        elif self._attending and number not in WARNING_SIGNALS:
            self._attending.cancel()
