"""This module connects a packed sweep's queue to the links, the ledger and the log."""

import asyncio
import math
import os
import signal
import time

from ddplaunch.base.errors import LaunchError
from ddplaunch.base.ranges import counted
from ddplaunch.base.threads import in_thread
from ddplaunch.comms import protocol
from ddplaunch.comms.console import Console
from ddplaunch.comms.protocol import TaskEnded
from ddplaunch.comms.rendezvous.server import Gathered
from ddplaunch.detect.entry import Entry
from ddplaunch.lead.run import SAME_SIGNAL_S
from ddplaunch.lead.task_ledger import Ledger
from ddplaunch.lead.task_queue import TaskQueue
from ddplaunch.plan.members import Member
from ddplaunch.plan.prepare import Setup
from ddplaunch.plan.sweep import Sweep
from ddplaunch.report.result import NodesLost, RunResult
from ddplaunch.report.usage import clock
from ddplaunch.schedulers.packed import TaskIdentity

_BAR_WIDTH = 30
_KILL_S = 1  # for a lost node's tasks to die after their agent has given them up
_FATES = {
    "requeued": "is queued again",
    "stopped": "was stopped",
    "bad slot": "is queued again, and its slot is given up",
    "lost": "is queued again, as its node was lost",
}


class SweepDriver:
    def __init__(
        self, setup: Setup, entry: Entry, sweep: Sweep, gathered: Gathered, console: Console
    ) -> None:
        self._setup, self._entry, self._sweep = setup, entry, sweep
        self._gathered, self._console = gathered, console
        self._hosts = {member.token: member.host for member in gathered.members}
        self._started_at: dict[int, float] = {}
        self._passed_at: dict[int, float] = {}
        self._began, self._has_bar = time.monotonic(), console.is_watched or os.isatty(2)

    async def run(self) -> RunResult:
        setup, sweep, gathered = self._setup, self._sweep, self._gathered
        for link in gathered.links.values():
            link.allow_silence(setup.options.recovery.node_timeout)
        slots = {m.token: len(m.gpus) // setup.options.placement.pack for m in gathered.members}
        try:
            self._ledger, self.queue = await in_thread(lambda: self._take_up(slots))
        except OSError as error:
            fix = "Name another folder with --log-dir."
            return RunResult.of_error(
                LaunchError(f"cannot write in {sweep.folder}: {error.strerror}. {fix}")
            )
        if not setup.options.logging.quiet:
            done = f", of which {len(self.queue.ended)} ended before," if self.queue.ended else ""
            self._say(
                f"{counted(len(sweep.arguments), 'task')}{done} in "
                f"{counted(sum(slots.values()), 'slot')} on {counted(len(slots), 'node')}; "
                f"job {sweep.name}; logs in {sweep.folder}"
            )
            for warning in filter(None, [*setup.options.idle, setup.local.warning]):
                self._say(f"warning: {warning}")
        while self._hand_out():
            self._take(*await gathered.inbox.get())
        if self._has_bar:
            self._console.write(2, b"\n", self, report_if_lost=False)
        return self.queue.result(sweep.name)

    def _take_up(self, slots: dict[str, int]) -> tuple[Ledger, TaskQueue]:
        sweep, allocation = self._sweep, self._setup.launch.allocation
        work = self._entry[:3], os.getcwd(), sweep.arguments
        ledger = Ledger.claim(
            sweep.folder, allocation.run_id() or sweep.name, allocation.requeues, work
        )
        starts = ledger.starts()
        ends = {
            n: ledger.end_of(n, starts[n] - 1) if n in starts else None for n in sweep.arguments
        }
        return ledger, TaskQueue(slots, ends, starts, self._setup.options.recovery)

    def _hand_out(self) -> bool:
        """Start what can be started, and tell whether anything runs."""
        sweep, job_id = self._sweep, self._setup.launch.allocation.job_id
        for (token, slot), task, starts in self.queue.hand_out():
            who = TaskIdentity(
                sweep.name, self._ledger.key, task, starts, job_id, self._hosts[token]
            )
            order = protocol.RunTask(slot, who, sweep.arguments[task], sweep.folder)
            self._gathered.links[token].send(order)
            self._started_at[task] = time.monotonic()
        self._draw()
        return bool(self.queue.running)

    def _take(self, member: Member, event: object) -> None:
        match event:
            case TaskEnded(slot) if (member.token, slot) in self.queue.running:
                task = self.queue.running[member.token, slot]
                self.queue.take((member.token, slot), event)
                self._describe(task, member.host, self.queue.ended.get(task, event))
            case protocol.Signalled(number, again):
                self.queue.note_signal(number)
                self._pass_on(number, at_once=again and number == signal.SIGINT)
            case protocol.OwnWarning():
                self.queue.note_signal(signal.SIGUSR1)
                self._tell_all(event)
            case protocol.OutOfTime():
                self._say("the job's time is nearly over; stopping the tasks for a requeue")
                self.queue.note_signal(signal.SIGTERM, is_out_of_time=True)
                self._pass_on(signal.SIGTERM)
            case protocol.Lost(is_silent, fence_s):
                self._say(f"warning: {member.host} was lost; its tasks go to other slots")
                self._console.hand_over(NodesLost([member.host], [member.writer], True))
                for _, slot in self.queue.lose(member.token):
                    loop, delay_s = asyncio.get_running_loop(), fence_s + _KILL_S
                    loop.call_later(delay_s, self._give_up, member, slot)
                if is_silent and len(self.queue.gone) == len(self._hosts) - 1:
                    self._checking = asyncio.ensure_future(self._stop_if_cut_off())

    async def _stop_if_cut_off(self) -> None:
        """The scheduler would start the job elsewhere, beside the part that we had kept."""
        setup = self._setup
        if await in_thread(lambda: setup.launch.allocation.job.job_has_node(setup.host)) is False:
            self._say(f"{setup.host} reaches neither the scheduler nor another node, so it stops")
            self._gathered.inbox.put_nowait(
                (self._gathered.members[0], protocol.Signalled(signal.SIGTERM))
            )

    def _give_up(self, member: Member, slot: int) -> None:
        task = self.queue.running[member.token, slot]
        end = self._ledger.end_of(task, self.queue.starts[task] - 1)  # It may just have ended.
        self._gathered.inbox.put_nowait((member, end or TaskEnded(slot, "lost")))

    def _pass_on(self, number: int, at_once: bool = False) -> None:
        if at_once or time.monotonic() > self._passed_at.get(number, -math.inf) + SAME_SIGNAL_S:
            self._passed_at[number] = time.monotonic()
            self._tell_all(protocol.PassSignal(0, number))

    def _tell_all(self, order: object) -> None:
        for link in self._gathered.links.values():
            link.send(order)

    def _describe(self, task: int, host: str, end: TaskEnded) -> None:
        took = clock(time.monotonic() - self._started_at.pop(task))
        fate = f"failed after {took}" if end.status else f"completed in {took}"
        why = f": {end.summary}" if end.summary and end.how in ("ended", "bad slot") else ""
        if why or not (self._has_bar or self._setup.options.logging.quiet):
            name = f"{self._sweep.name}_{task} ({self._sweep.labels[task]})"
            count = f"[{len(self.queue.ended)}/{len(self._sweep.arguments)}]"
            self._say(f"{count} {name} on {host} {_FATES.get(end.how, fate)}{why}")

    def _say(self, text: str) -> None:
        erase_bar = "\r\x1b[K" if self._has_bar else ""
        line = f"{erase_bar}ddplaunch: {text}\n"
        self._console.write(2, line.encode(errors="backslashreplace"), self, report_if_lost=False)

    def _draw(self) -> None:
        if self._has_bar:
            queue, count = self.queue, len(self._sweep.arguments)
            bar = ("#" * (_BAR_WIDTH * len(queue.ended) // max(count, 1))).ljust(_BAR_WIDTH, ".")
            line = (
                f"\r[{bar}] {len(queue.ended)}/{count}, {len(queue.running)} running, "
                f"{len(queue.failed)} failed, {clock(time.monotonic() - self._began)}\x1b[K"
            )
            self._console.write(2, line.encode(), self, report_if_lost=False)
