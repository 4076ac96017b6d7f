"""This module runs one agent, from the rendezvous to the job's end.

The agent obeys the lead, which may be in the same process.
"""

import asyncio
import signal
import time

from ddplaunch.agent import lost_lead
from ddplaunch.agent.finish import remove_saves
from ddplaunch.agent.gpu_trial import GpuTrial
from ddplaunch.agent.node_attempt import NodeAttempt
from ddplaunch.agent.node_plan import NodePlan, Preloader
from ddplaunch.agent.participant import Participant
from ddplaunch.agent.supervisor import Supervisor
from ddplaunch.base.debug import ignoring
from ddplaunch.base.processes import WARNING_SIGNALS, allow_many_files, signal_name
from ddplaunch.base.threads import in_thread
from ddplaunch.comms import protocol
from ddplaunch.comms.rendezvous.join import Meeting
from ddplaunch.comms.rendezvous.link import Link, LinkLost
from ddplaunch.comms.rendezvous.server import Gathered
from ddplaunch.lead import blame
from ddplaunch.lead.driver import Driver
from ddplaunch.lead.membership import Membership
from ddplaunch.plan.assign import Assignment, start_line
from ddplaunch.plan.requeue import RequeueFacts, decide
from ddplaunch.report.report_json import write_report
from ddplaunch.report.result import AttemptResult, Observer, RunResult
from ddplaunch.report.text import describe_run

_REPORT_S = 10
_REJOIN_S, _RETRY_S = 60, 15  # in all, unless --join-timeout is given; and for one try


def run_agent(plan: NodePlan, preloader: Preloader, observer: Observer) -> RunResult:
    allow_many_files()  # The preloader has started, so the ranks keep the original limit.
    return asyncio.run(_Agent(plan, preloader, observer).run())


class _Agent(Participant):
    def __init__(self, plan: NodePlan, preloader: Preloader, observer: Observer) -> None:
        super().__init__(plan.setup, observer)
        self._plan, self._preloader = plan, preloader
        self._gpu_trial = GpuTrial(plan.setup)
        self._attempt: NodeAttempt | None = None
        self._assignment: Assignment | None = None  # the latest one; it has no ranks on a spare
        self._driver: Driver | None = None
        self._warned_of_unhandled = self._progressed_before = False

    async def run(self) -> RunResult:
        self._supervisor = Supervisor(self._plan, self._preloader, self._console)
        with self._signals:
            try:
                result = await self._take_part()
            finally:
                self._gpu_trial.call_off()
                self._supervisor.close(not self._attempt or self._attempt.done.done())
            result = await self._finish.drain(result)
            if not (result.status or result.requeue or result.terminated):  # TERM may requeue it.
                await remove_saves(self._supervisor.for_resuming)
            return result

    async def _take_part(self) -> RunResult:
        self._supervisor.control_socket = await self._listen()
        meeting = await self._meet()
        if isinstance(meeting, RunResult):
            return await self._finish.conclude(meeting)
        if meeting.gathered:
            return await self._lead(meeting.link, meeting.gathered)
        return await self._follow(meeting)

    async def _lead(self, own_link: Link, gathered: Gathered) -> RunResult:
        setup, console = self._setup, self._console

        def before_kill(result: RunResult) -> None:
            console.print(describe_run(result, setup.launch.allocation.advice))
            self._start(self._write_report(result))

        console.announce()
        self._supervisor.store_socket = gathered.store
        self._driver = driver = Driver(setup, gathered, console, before_kill, self._finish.observer)
        self._start_clock()
        obeying, deciding = self._start(self._obey(own_link)), self._start(driver.run())
        await asyncio.wait([obeying, deciding], return_when=asyncio.FIRST_COMPLETED)
        result: RunResult = (deciding if deciding.done() else obeying).result()
        warnings = [each for each in (gathered.warning, setup.local.warning) if each]
        await self._write_report(result)
        # The report comes before any agent exits, which could make srun kill the others.
        result = await self._finish.conclude(result._replace(warnings=warnings))
        await gathered.end_all(result, driver.membership.gone)
        return result

    async def _follow(self, meeting: Meeting) -> RunResult:
        launch, (link, met, _) = self._setup.launch, meeting
        link.allow_silence(met.silence_s)
        try:
            result = await self._obey(link)
        except LinkLost as lost:
            result = await self._stop_without_lead(met, lost.silent)
            await link.give_up()  # The lead may have heard us again, just too late.
            if launch.shares_log:
                return await self._report_lost_lead(result, met, lost.silent)
            if lost.silent and met.readmits and not self._signals.stops:
                self._console.say(f"{met.lead_host} does not answer; trying to join it again")
                if again := await self._rejoin():
                    return await self._follow(again)
            await self._write_report(result)
            return await self._finish.conclude(result)
        return self._repeat(result)

    async def _rejoin(self) -> Meeting | None:
        """Try until the join timeout, since this host's networks may come back one by one."""
        network = self._setup.options.network
        patience_s = network.join_timeout if "join_timeout" in network.sources else _REJOIN_S
        give_up_at, last = time.monotonic() + patience_s, RunResult()
        while (left_s := give_up_at - time.monotonic()) > 0 and not self._signals.stops:
            if isinstance(met := await self._meet(again_s=min(left_s, _RETRY_S)), Meeting):
                return met
            last = met
            await asyncio.sleep(1)
        self._console.say(f"{self._setup.host} could not join again: {last.error}")
        return None

    async def _stop_without_lead(self, met: protocol.Met, silent: bool) -> RunResult:
        host, attempt, part = self._setup.host, self._attempt, self._assignment
        how = f"no answer to {host} for {met.silence_s:g} s" if silent else "its agent died"
        failure = blame.lost_lead(met.lead_host, part.lead_ranks if part else (), how)
        if attempt and met.fences:
            await lost_lead.fence(attempt, self._supervisor)
        if attempt:
            await lost_lead.stop_ranks(
                attempt, self._signals, self._setup.options.recovery.shutdown_timeout
            )
        started_at, cut_off = (
            (attempt.started_at, attempt.cut_off) if attempt else (time.time(), ())
        )
        record = AttemptResult(started_at, time.time(), (), failure, cut_off)
        return RunResult(failure.status, run_id=part.run_id if part else "", attempts=[record])

    async def _report_lost_lead(
        self, result: RunResult, met: protocol.Met, silent: bool
    ) -> RunResult:
        """Report the lead's loss, if this is the one node that is to do so in a shared log."""
        setup, allocation = self._setup, self._setup.launch.allocation
        if self._assignment and not self._assignment.reports_lost_lead:
            return result
        reporter = lost_lead.LeadLossReporter(setup, self._signals, met.lead_host)
        may_be_replaced = silent and met.fences and bool(allocation.job_id)
        # Only an outer launcher, which hears the lead too, can tell that a silent one is gone.
        is_heard = self._console.is_read_by_us or not silent
        facts = RequeueFacts(
            setup.options.recovery.requeue_on, "lost node", signals=self._signals.stops
        )
        # The lead knew of all progress, but this node knows only of its own ranks'.
        result = result._replace(progressed=not self._attempt or self._has_progressed())
        if is_heard and decide(facts):
            result = result._replace(requeue=True, leave_out=[met.lead_host])
        if silent:
            await reporter.leave_lead_time()
        if may_be_replaced and not await reporter.is_sure():
            self._console.hand_over(result)
            return result
        await self._write_report(result)
        concluded = await self._finish.conclude(result)
        if may_be_replaced:
            await reporter.take_over(describe_run(result, allocation.advice), result.progressed)
        return concluded

    def _has_progressed(self) -> bool:
        return self._progressed_before or bool(self._attempt and self._attempt.progressed)

    async def _obey(self, link: Link) -> RunResult:
        while True:
            order, attempt = await link.receive(), self._attempt
            match order:
                case protocol.End(result):
                    return result
                case protocol.Start():
                    self._begin(order, link)
                case protocol.Wait(assignment):
                    self._assignment = assignment
                    self._start(self._tell_when_loaded(link))
                case protocol.DropStore(number):
                    self._start(self._drop_store(number, link))
                case protocol.SendStacks(number) if attempt and attempt.number == number:
                    attempt.send_stacks(order)
                case protocol.PassSignal(number, which) if attempt and attempt.number == number:
                    attempt.pass_signal(which)
                    if self._driver and which in WARNING_SIGNALS and attempt.ignores(which):
                        self._start(self._on_unhandled_warning(which))
                case protocol.Stop(number, term, wait_s) if attempt and attempt.number == number:
                    attempt.stop(term, wait_s)
                case _:
                    raise AssertionError(f"the lead sent {order!r}")

    def _begin(self, start: protocol.Start, link: Link) -> None:
        self._gpu_trial.call_off()
        if self._driver and not self._attempt and not self._setup.options.logging.quiet:
            self._announce(start.assignment, self._driver.membership)
        self._assignment, self._progressed_before = start.assignment, self._has_progressed()
        self._attempt = NodeAttempt(start, self._supervisor, link.send)

    def _announce(self, assignment: Assignment, membership: Membership) -> None:
        setup, folder = self._setup, self._plan.log_folder(assignment)
        line = start_line(setup, assignment, membership.active, membership.spares)
        if self._plan.start.group == "ours":
            line += "; group started for the script"
        self._console.say(f"{line}; logs in {folder}" if folder else line)
        warnings = [*setup.options.idle, setup.local.warning, membership.warning()]
        if membership.renumbers and setup.launch.task and not self._console.is_read_by_us:
            warnings.append(setup.launch.allocation.advice.without_outer_launcher)
        for warning in filter(None, warnings):
            self._console.say(f"warning: {warning}")

    async def _tell_when_loaded(self, link: Link) -> None:
        await self._supervisor.loaded.wait()
        link.send(protocol.Loaded(await self._gpu_trial.fault()))

    async def _on_unhandled_warning(self, number: int) -> None:
        """Stop the job if an unhandled warning signal means pre-emption, or else warn of it.

        A site may send the job's warning signal in place of pre-emption's TERM.
        """
        allocation, options = self._setup.launch.allocation, self._setup.options
        if await in_thread(allocation.job.is_preempted):
            self._signals.take(signal.SIGTERM)
        heeded = "time-limit" in options.recovery.requeue_on or self._plan.start.will_heed_warning
        if allocation.job_id and not heeded and not self._warned_of_unhandled:
            self._warned_of_unhandled = True
            self._console.say(
                f"warning: nothing handles {signal_name(number)}, so the job will end at its time "
                "limit, and lose all work since its last checkpoint. Use --requeue-on time-limit."
            )

    async def _drop_store(self, attempt: int, link: Link) -> None:
        await self._supervisor.drop_store()
        link.send(protocol.StoreDropped(attempt))

    async def _answer(self, request: object, pid: int) -> object:
        match request:
            case protocol.DescribeStacks() | protocol.DescribeFullStacks() if self._driver:
                full = isinstance(request, protocol.DescribeFullStacks)
                lines, setup = await self._driver.describe_stacks(full), self._setup
                if setup.options.placement.pack:
                    lines = [f"{setup.launch.allocation.job_name()}:", *lines]
                return protocol.StackLines(lines)
            case protocol.Signalled(number) if self._link:
                self._signals.take(number)
            case protocol.OutOfTime() if self._link:
                self._link.send(request)
            case protocol.OwnWarning() if self._supervisor.warned or self._signals.seen:
                pass
            case protocol.OwnWarning(number) if self._attempt and (
                number or self._attempt.has_listeners
            ):
                self._console.say("the job's time limit is near, so the ranks are warned")
                self._signals.take(number or signal.SIGUSR1)
            case protocol.FromRank(number, news) if (
                self._attempt and self._attempt.number == number
            ):
                self._attempt.hear(news, pid)
            case _:
                return None
        return protocol.Heard(warned=self._supervisor.warned)

    async def _write_report(self, result: RunResult) -> None:
        folder = self._plan.log_folder(self._assignment) if self._assignment else None
        if not (paths := self._finish.report_paths(folder)):
            return

        def write() -> None:
            for path in paths:
                try:
                    write_report(path, result, self._setup.launch.allocation.requeues)
                except OSError as error:
                    self._console.say(f"warning: cannot write {path}: {error.strerror}")

        with ignoring(asyncio.TimeoutError):
            await asyncio.wait_for(in_thread(write), _REPORT_S)
