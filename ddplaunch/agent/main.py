"""One agent, from the roll call to the job's end. It obeys the lead, which may be itself."""

import asyncio
import contextlib
import os
import signal
import socket
import zlib
from collections.abc import Mapping

from ddplaunch import long_lines
from ddplaunch.agent.preloader_client import Preloader
from ddplaunch.agent.rank_exit import signal_name
from ddplaunch.agent.setup import Setup
from ddplaunch.agent.supervisor import KILL_GRACE_S, Supervisor
from ddplaunch.console import Console
from ddplaunch.control import open_peephole
from ddplaunch.errors import LaunchError
from ddplaunch.finish import conclude
from ddplaunch.lead.run import Judge
from ddplaunch.options import Options
from ddplaunch.plan.shape import Launch
from ddplaunch.processes import RELAYED_SIGNALS, WARNING_SIGNALS, allow_many_files
from ddplaunch.rendezvous.facts import describe_member
from ddplaunch.rendezvous.join import Meeting, attend
from ddplaunch.rendezvous.link import SILENCE_S, Link, LinkLost
from ddplaunch.rendezvous.server import Lead
from ddplaunch.runs.report_json import write_run_report
from ddplaunch.runs.result import RunResult

_SLURM_SIGNAL_S = 0.3  # for Slurm's own copy of a signal to arrive, so that ranks get just one


def run_agent(setup: Setup, preloader: Preloader) -> int:
    allow_many_files()  # the preloader has started, so the ranks keep the original limit
    return asyncio.run(_Agent(setup).run(preloader))


def spread_error(
    error: LaunchError, launch: Launch, options: Options, env: Mapping[str, str], host: str
) -> int:
    """This member cannot run. Tell the others, so that they do not wait for it."""
    console = _console(launch, env)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, RELAYED_SIGNALS)
    if launch.shape == "hosts":  # somebody is watching this host's own terminal
        console.say(f"error: {error}")
    me = describe_member(launch, options, env, host, str(error))
    try:
        asyncio.run(attend(launch, options, env, me, console.say))
    except LaunchError as shared:
        if launch.shape != "hosts":
            conclude(RunResult.of_error(shared), console, launch.job, options, env)
    return error.status


def _console(launch: Launch, env: Mapping[str, str]) -> Console:
    mark, task = env.get(long_lines.FRAMES_VARIABLE), launch.task
    return Console(long_lines.make_tag(mark, task.rank) if mark and task else None)


def _claim_task(launch: Launch) -> socket.socket | None:
    """Two launches at once from one task would share an identity, and could swap members."""
    if not launch.task or launch.size == 1:
        return None
    claim = socket.socket(socket.AF_UNIX)
    name = zlib.crc32(os.fsencode(launch.identity))
    try:
        claim.bind(f"\0ddplaunch-task/{os.getuid()}/{name}/{launch.task.rank}")
    except OSError:
        raise LaunchError(
            f"{launch.reason} runs another launch already. Give each its own --rdzv-id."
        ) from None
    return claim


class _Agent:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._console = _console(setup.launch, setup.env)
        self._link: Link | None = None
        self._signals: list[int] = []
        self._tasks: list[asyncio.Future[None]] = []

    async def run(self, preloader: Preloader) -> int:
        setup, loop = self._setup, asyncio.get_running_loop()
        self._crew = Supervisor(setup, preloader, self._console)
        try:
            self._claim = _claim_task(setup.launch)
            me = describe_member(setup.launch, setup.options, setup.env, setup.host, setup.local)
            attending = attend(setup.launch, setup.options, setup.env, me, self._console.say)
            self._attending = asyncio.ensure_future(attending)
            for number in RELAYED_SIGNALS:
                loop.add_signal_handler(number, self._on_signal, number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, RELAYED_SIGNALS)
            try:
                meeting = await self._attending
            except LaunchError as error:
                return self._end_with(RunResult.of_error(error))
            except asyncio.CancelledError:
                last = self._signals[-1]
                text = f"ddplaunch: {signal_name(last)} ended the roll call on {setup.host}"
                return self._end_with(RunResult(128 + last, text))
            self._link = meeting.link
            if meeting.lead:
                return await self._lead(meeting, meeting.lead)
            return await self._follow(meeting)
        finally:
            self._crew.dismiss()
            for number in RELAYED_SIGNALS:  # a late signal must not replace the job's status
                loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_IGN)

    def _end_with(self, outcome: RunResult) -> int:
        setup = self._setup
        return conclude(outcome, self._console, setup.launch.job, setup.options, setup.env)

    def _on_signal(self, number: int) -> None:
        again = number in self._signals
        self._signals.append(number)
        if number in WARNING_SIGNALS:
            self._crew.warned = number
        elif not self._link:
            self._attending.cancel()
        if self._link:
            self._link.send("signalled", number=number, again=again)

    async def _lead(self, meeting: Meeting, lead: Lead) -> int:
        setup, job = self._setup, self._setup.launch.job
        self._console.announce()
        if not setup.options.quiet:
            self._console.say(setup.summary(meeting.assignment))
            if setup.local.warning:
                self._console.say(f"warning: {setup.local.warning}")
        judge = Judge(lead, setup.options, job is not None, self._console, self._crew.drop_store)
        if job:
            await open_peephole(job.id, judge.describe_stacks)
        obeying = asyncio.ensure_future(self._obey(meeting))
        outcome = await judge.run()
        if folder := setup.log_folder(meeting.assignment):
            with contextlib.suppress(OSError):  # the ranks' files have warned of it already
                write_run_report(folder, outcome, judge.hosts, judge.reports)
        # The report comes before any agent exits, which could make srun kill the others.
        status = self._end_with(outcome)
        judge.tell_all("end", outcome=outcome._replace(status=status, requeue=False))
        await obeying
        return status

    async def _follow(self, meeting: Meeting) -> int:
        launch = self._setup.launch
        try:
            outcome, speaks = await self._obey(meeting), launch.shape == "hosts"
        except LinkLost as lost:
            self._crew.stop()
            await asyncio.wait([self._crew.attempt], timeout=5 * KILL_GRACE_S)
            how = (
                f"no answer to {self._setup.host} for {SILENCE_S} s"
                if lost.silent
                else "its agent died"
            )
            text = f"ddplaunch: failed: the lead, with {meeting.assignment.lead}, was lost: {how}"
            # Where all share one log, one node speaks for the lead.
            outcome, speaks = (
                RunResult(1, text),
                launch.shape == "hosts" or meeting.assignment.reports_lost_lead,
            )
        return self._end_with(outcome) if speaks else outcome.status

    async def _obey(self, meeting: Meeting) -> RunResult:
        link, crew = meeting.link, self._crew
        store = meeting.lead.store_socket if meeting.lead else None
        while True:
            order = await link.receive()
            if order["kind"] == "start":
                crew.begin(link, meeting.assignment, store, order["attempt"])
            elif order["kind"] == "stop":
                crew.stop(order["grace_s"])
            elif order["kind"] == "stacks":
                self._tasks.append(asyncio.ensure_future(self._send_stacks(link)))
            elif order["kind"] == "signal":
                delay_s = _SLURM_SIGNAL_S if self._setup.launch.job else 0
                asyncio.get_running_loop().call_later(delay_s, crew.relay, order["number"])
            elif order["kind"] == "end":
                return RunResult(*order["outcome"])

    async def _send_stacks(self, link: Link) -> None:
        running = [rank for rank in self._crew.ranks.values() if rank.ending is None]
        stacks = await asyncio.gather(*(rank.stack() for rank in running))
        link.send("stacks", stacks=[(r.number, s) for r, s in zip(running, stacks, strict=True)])
