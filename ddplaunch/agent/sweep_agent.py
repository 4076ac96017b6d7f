"""This module is a node's agent in a packed sweep. It passes the lead's orders to its slots."""

import asyncio
import signal
from collections.abc import Sequence

from ddplaunch.agent.node_plan import NodePlan, Preloader
from ddplaunch.agent.output import Output, Route
from ddplaunch.agent.participant import Participant
from ddplaunch.agent.slot import Slot
from ddplaunch.base.processes import WARNING_SIGNALS, allow_many_files, end_descendants, send_signal
from ddplaunch.base.threads import in_thread
from ddplaunch.comms import control, protocol
from ddplaunch.comms.rendezvous.join import Meeting
from ddplaunch.comms.rendezvous.link import Link, LinkLost
from ddplaunch.comms.rendezvous.server import Gathered
from ddplaunch.lead import blame
from ddplaunch.lead.sweep_driver import SweepDriver
from ddplaunch.plan.sweep import Sweep
from ddplaunch.report.result import Observer, RunResult

_RETRY_S = 1


def run_sweep(plan: NodePlan, preloader: Preloader, sweep: Sweep, observer: Observer) -> RunResult:
    allow_many_files()
    count = len(plan.setup.local.devices) // plan.setup.options.placement.pack
    slots = [Slot(plan, preloader, observer) for _ in range(count)]  # before any thread starts
    return asyncio.run(_SweepAgent(plan, preloader, sweep, slots, observer).run())


class _SweepAgent(Participant):
    def __init__(
        self,
        plan: NodePlan,
        preloader: Preloader,
        sweep: Sweep,
        slots: Sequence[Slot],
        observer: Observer,
    ) -> None:
        super().__init__(plan.setup, observer)
        self._entry, self._preloader, self._sweep, self._slots = plan.entry, preloader, sweep, slots
        self._agents: dict[int, int] = {}  # each busy slot's pid
        self._passed: set[int] = set()  # the signals that a task gets at its start
        self._loaded = asyncio.Event()

    async def run(self) -> RunResult:
        output = Output(self._console)
        output.follow(self._preloader.output, 2, Route())
        asyncio.get_running_loop().add_reader(self._preloader.channel, self._note_loaded)
        self._links = [await Link.over(slot.channel) for slot in self._slots]
        with self._signals:
            await self._listen()
            try:
                if isinstance(meeting := await self._meet(), RunResult):
                    result = await self._finish.conclude(meeting)
                elif meeting.gathered:
                    result = await self._lead(meeting.link, meeting.gathered)
                else:
                    result = await self._follow(meeting)
            finally:
                self._kill_all()
                output.close()
            return await self._finish.drain(result)

    def _note_loaded(self) -> None:
        asyncio.get_running_loop().remove_reader(self._preloader.channel)
        self._loaded.set()

    def _kill_all(self) -> None:
        for slot in self._slots:
            send_signal(slot.pid, signal.SIGKILL)
        end_descendants(self._preloader.pid)
        self._preloader.kill()

    async def _lead(self, own_link: Link, gathered: Gathered) -> RunResult:
        self._console.announce()
        self._start_clock()
        self._start(self._obey(own_link))
        driver = SweepDriver(self._setup, self._entry, self._sweep, gathered, self._console)
        result = await self._finish.conclude(await driver.run())
        await gathered.end_all(result, gone=())
        return result

    async def _follow(self, meeting: Meeting) -> RunResult:
        link, met, _ = meeting
        link.allow_silence(met.silence_s)
        try:
            return self._repeat(await self._obey(link))
        except LinkLost as lost:
            self._kill_all()  # The lead may be giving these tasks to others.
            how = f"no answer to {self._setup.host}" if lost.silent else "its agent died"
            failure = blame.lost_lead(met.lead_host, (), how)
            return await self._finish.conclude(RunResult.of_failure(failure))

    async def _obey(self, link: Link) -> RunResult:
        while True:
            match order := await link.receive():
                case protocol.End(result):
                    return result
                case protocol.RunTask():
                    self._start(self._run_task(order, link))
                case protocol.PassSignal(_, number):
                    self._passed.add(number)
                    if number not in WARNING_SIGNALS:  # Tasks need not wait for the imports.
                        self._loaded.set()
                    for pid in self._agents.values():
                        send_signal(pid, number)
                case protocol.OwnWarning():
                    for slot, pid in self._agents.items():
                        self._start(self._warn_listeners(slot, pid))

    async def _run_task(self, order: protocol.RunTask, link: Link) -> None:
        await self._loaded.wait()
        end: object = protocol.TaskEnded(order.slot, "stopped")
        if self._passed.issubset(WARNING_SIGNALS):
            (slot := self._links[order.slot]).send(order)
            try:
                pid = await slot.receive()
                assert isinstance(pid, int)
                self._agents[order.slot] = pid
                for number in self._passed:
                    send_signal(pid, number)
                end = await slot.receive()
            except LinkLost:
                end = protocol.TaskEnded(order.slot, "bad slot", 1, "the slot's process has died")
            self._agents.pop(order.slot, None)
        link.send(end)

    async def _warn_listeners(self, slot: int, pid: int) -> None:
        def tell() -> bool:
            job_id = self._setup.launch.allocation.job_id
            return control.tell_agent(job_id, f"/{pid}/", protocol.OwnWarning(0))

        while self._agents.get(slot) == pid and not await in_thread(tell):
            await asyncio.sleep(_RETRY_S)

    async def _answer(self, request: object, pid: int) -> object:
        match request:
            case protocol.OwnWarning() if self._passed:
                pass
            case protocol.Signalled(number) | protocol.OwnWarning(number) if self._link and number:
                self._signals.take(number)
            case protocol.OutOfTime() | protocol.OwnWarning() if self._link:
                self._link.send(request)
            case _:
                return None
        return protocol.Heard(warned=bool(self._passed))
