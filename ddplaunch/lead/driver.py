"""This module connects the lead's state machine to the links, the clock and the log."""

import asyncio
import itertools
import math
import signal
import time
from collections.abc import Callable

from ddplaunch.base.threads import in_thread
from ddplaunch.comms import protocol
from ddplaunch.comms.console import Console
from ddplaunch.comms.rendezvous.server import Gathered
from ddplaunch.lead import events
from ddplaunch.lead.membership import Membership
from ddplaunch.lead.run import Run
from ddplaunch.lead.usage_keeper import UsageKeeper
from ddplaunch.plan.prepare import Setup
from ddplaunch.report.result import NodesLost, Observer, RunResult
from ddplaunch.report.text import describe_attempt
from ddplaunch.report.usage import NodeUse

_TRACE_LENGTH = 200


class Driver:
    def __init__(
        self,
        setup: Setup,
        gathered: Gathered,
        console: Console,
        before_kill: Callable[[RunResult], None],
        observer: Observer,
    ) -> None:
        self._gathered, self._console, self._before_kill = gathered, console, before_kill
        launch, allocation = setup.launch, setup.launch.allocation
        self._job, self._advice = allocation.job, allocation.advice
        self._debug, self._on_restart = setup.options.logging.debug, observer.restarted
        self._usage = UsageKeeper(setup, gathered.members[0], observer)
        recovery = setup.options.recovery
        self._began = now = time.monotonic()
        for link in gathered.links.values():
            link.allow_silence(recovery.node_timeout)
        self._silence_s, self._are_tasks = recovery.node_timeout, launch.task is not None
        self.membership = Membership(gathered.members, setup.launch.node_count)
        site, epoch_s = gathered.site, time.time() - now
        self._run = Run(
            self.membership, site, recovery, now, epoch_s, allocation.grace_s, launch.admits_late
        )
        self._queries: dict[int, asyncio.Future[list[str]]] = {}
        self._query_numbers = itertools.count()
        self._asking_scheduler: asyncio.Future[None] | None = None
        self._checking: asyncio.Future[None] | None = None

    async def run(self) -> RunResult:
        run, inbox, loop = self._run, self._gathered.inbox, asyncio.get_running_loop()
        self._carry_out()
        loop.add_signal_handler(signal.SIGCONT, self._on_resume)
        while run.result is None:
            timer = None
            if inbox.empty() and run.deadline < math.inf:
                timer = loop.call_later(run.deadline - time.monotonic(), self._post, events.Tick())
            member, event = await inbox.get()
            if timer:
                timer.cancel()
            if isinstance(event, NodeUse):
                self._usage.take(member, event)
                event = events.Tick()
            if isinstance(event, protocol.Admitted):
                self._gathered.links[member.token].allow_silence(self._silence_s)
            elif member.token not in self.membership.members or not isinstance(event, events.Event):
                continue  # A surplus member sent it, having come as the rendezvous closed.
            before = run.attempt.number, run.attempt.phase
            if not isinstance(event, protocol.Progress | protocol.Observed | events.Tick):
                self._trace(f"from {member.host}", event)
            run.handle(event, time.monotonic(), member.token)
            self._carry_out()
            if before != (run.attempt.number, run.attempt.phase):
                self._trace(f"attempt {run.attempt.number} is", run.attempt.phase)
            if isinstance(event, protocol.Signalled) and event.number == signal.SIGTERM:
                self._ask_scheduler()
        return self._usage.conclude(run.result, run.attempt.wants_requeue)

    async def describe_stacks(self, full: bool) -> list[str]:
        query = next(self._query_numbers)
        self._queries[query] = answer = asyncio.get_running_loop().create_future()
        self._post(events.StacksWanted(query, full))
        return [] if self._run.result else await answer

    def _on_resume(self) -> None:
        """Reset the stall detector, since time in which the job was suspended is not a stall."""
        self._post(protocol.Progress(self._run.attempt.number, trained=False))

    def _post(self, event: events.Event) -> None:
        self._gathered.inbox.put_nowait((self._gathered.members[0], event))

    def _ask_scheduler(self) -> None:
        async def ask() -> None:
            if (after_s := await in_thread(self._job.kill_wait_s)) is not None:
                self._post(events.KillExpected(after_s))
            await asyncio.sleep(1)  # The other nodes report the same TERM.

        if not self._asking_scheduler or self._asking_scheduler.done():
            self._asking_scheduler = asyncio.ensure_future(ask())

    async def _check_contact(self) -> None:
        reached = None
        if self._are_tasks:
            reached = await in_thread(lambda: self._job.job_has_node(self.membership.lead.host))
        self._post(events.Contact(reached))

    def _carry_out(self) -> None:
        for effect in self._run.take_effects():
            match effect:
                case events.Send(node, order):
                    self._trace(f"to {self.membership.members[node].host}", order)
                    self._gathered.links[node].send(order)
                case events.Say(text):
                    self._console.say(text)
                case events.Answer(query, lines):
                    self._queries.pop(query).set_result(list(lines))
                case events.GoingOn(so_far, after_fault):
                    self._on_restart(so_far.restarts)
                    last = self._usage.explain(so_far.attempts[-1])
                    shown = last if after_fault else last._replace(failure=None, cut_off=())
                    self._console.print(describe_attempt(shown, self._advice))
                case events.CheckContact():
                    if not self._checking or self._checking.done():
                        self._checking = asyncio.ensure_future(self._check_contact())
                case NodesLost():
                    self._console.hand_over(effect)
                case events.AboutToBeKilled(result):
                    self._before_kill(result)

    def _trace(self, what: str, thing: object) -> None:
        if self._debug:
            text = f"{time.monotonic() - self._began:.3f} s: {what} {thing!r}"
            self._console.say(f"lead at {text[:_TRACE_LENGTH]}")
