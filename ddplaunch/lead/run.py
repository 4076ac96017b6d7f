"""The lead's decisions for the whole job: when it has failed, why, and whether to start again."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Awaitable, Callable

from ddplaunch.agent.rank_exit import RankExit
from ddplaunch.agent.supervisor import KILL_GRACE_S
from ddplaunch.console import Console
from ddplaunch.lead.blame import OWN_FAULTS, Evidence, Failure, NodeLoss, explain
from ddplaunch.lead.stack_groups import Frames, group_stacks
from ddplaunch.options import Options
from ddplaunch.processes import INTERRUPT_SIGNALS, WARNING_SIGNALS
from ddplaunch.rendezvous.link import SILENCE_S, Message
from ddplaunch.rendezvous.server import Lead, Peer
from ddplaunch.runs.result import RunResult

_COLLECT_S = 0.2  # for the same error from other ranks
_SEEK_CAUSE_S = 0.3  # for the error behind a communication error
_STACKS_S = 1
_REAP_S = 10  # beyond the grace, for a node to confirm that its ranks are gone
_SLURM_GRACE_S = 600  # above sites' KillWait; Slurm's own KILL comes first
_SAME_SIGNAL_S = 1
_PATIENT_S = 1  # before we say why Ctrl-C has not ended the job yet


class Judge:
    def __init__(
        self,
        lead: Lead,
        options: Options,
        in_slurm: bool,
        console: Console,
        drop_store: Callable[[], Awaitable[None]],
    ) -> None:
        self.reports: list[Failure | None] = []  # one for each attempt
        self.hosts = {r: p.member.host for p in lead.peers for r in lead.ranks[p.member.token]}
        self._lead, self._options, self._in_slurm = lead, options, in_slurm
        self._console, self._drop_store = console, drop_store
        self._losses: dict[str, NodeLoss] = {}
        self._signalled: tuple[int, str] | None = None
        self._relayed_at: dict[int, float] = {}
        self._forced = self._requeue = False
        self._endings: dict[int, RankExit] = {}
        self._kinds: set[str] = set()
        self._stacks: dict[int, Frames] = {}
        self._busy: set[str] = set()
        self._asked: set[str] = set()
        self._stacks_taken = asyncio.Event()

    async def run(self) -> RunResult:
        while True:
            report = await self._attempt()
            self.reports.append(report)
            if self._requeue and (report is None or report.kind in ("early exit", "stopped")):
                return RunResult(requeue=True)
            if report is None:
                return RunResult()
            if report.overflow:
                self._console.print(report.overflow)
            final = self._busy or self._losses or self._signalled or report.kind == "refused"
            if final or len(self.reports) > self._options.max_restarts:
                return RunResult(report.status, report.text)
            self._console.print(report.text)
            self._console.say(f"restart {len(self.reports)} of {self._options.max_restarts}")
            await self._drop_store()

    def tell_all(self, kind: str, **fields: object) -> None:
        for peer in self._lead.peers:
            peer.link.send(kind, **fields)

    async def describe_stacks(self) -> list[str]:
        """For `ddplaunch stacks`, while `run` goes on reading the members' messages."""
        self._ask_for_stacks()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._stacks_taken.wait(), 5 * _STACKS_S)
        running = {r: self._stacks.get(r, ()) for r in self.hosts if r not in self._endings}
        return group_stacks(running, self.hosts)[0]

    async def _attempt(self) -> Failure | None:
        self._endings, self._kinds, self._stacks = {}, set(), {}
        self._busy = {peer.member.token for peer in self._lead.peers} - self._losses.keys()
        self.tell_all("start", attempt=len(self.reports))
        await self._until(lambda: self._has_failed() or self._signalled_by(*INTERRUPT_SIGNALS))
        await self._until(self._is_settled, _COLLECT_S)
        if self._signalled and not self._losses:
            await self._allow_grace()
        elif not self._has_cause():
            await self._until(self._has_cause, _SEEK_CAUSE_S)
        if self._busy and not self._has_cause():
            self._ask_for_stacks()
            await self._until(lambda: not self._asked, _STACKS_S)
        # With no peers to hold up, a rank may take its time over its exit handlers.
        alone = len(self.hosts) == 1 and not self._signalled
        grace_s = self._options.shutdown_timeout if alone else KILL_GRACE_S
        if self._busy:
            self.tell_all("stop", grace_s=grace_s)
        await self._until(lambda: False, grace_s + _REAP_S)
        endings = list(self._endings.values())
        return explain(Evidence(self.hosts, endings, self._blamed(), self._stacks, self._signalled))

    async def _allow_grace(self) -> None:
        """After a signal from outside, the script's own handlers get their time."""
        slurm = self._in_slurm and not self._signalled_by(*INTERRUPT_SIGNALS)
        grace_s = _SLURM_GRACE_S if slurm else self._options.shutdown_timeout
        await self._until(self._must_stop_now, min(grace_s, _PATIENT_S))
        if self._busy and not self._must_stop_now() and self._signalled_by(signal.SIGINT):
            self._console.say(f"giving the ranks {grace_s:g} s to stop; Ctrl-C again ends them")
        await self._until(self._must_stop_now, grace_s - _PATIENT_S)

    def _must_stop_now(self) -> bool:
        return self._forced or bool(self._losses)

    def _signalled_by(self, *numbers: int) -> bool:
        return self._signalled is not None and self._signalled[0] in numbers

    def _blamed(self) -> list[NodeLoss]:
        """When every other node falls silent at once, it is the lead that was cut off."""
        me, *others = self._lead.peers
        silent = [loss for loss in self._losses.values() if "no answer" in loss.how]
        elsewhere = [peer for peer in others if peer.member.host != me.member.host]
        if len(silent) == len(elsewhere) and len({loss.host for loss in silent}) > 1:
            ranks = [rank for rank, host in self.hosts.items() if host == me.member.host]
            return [NodeLoss(me.member.host, ranks, f"it reached no other node for {SILENCE_S} s")]
        return list(self._losses.values())

    def _has_cause(self) -> bool:
        return bool(self._losses) or not self._kinds.isdisjoint(OWN_FAULTS)

    def _has_failed(self) -> bool:
        return self._has_cause() or "communication" in self._kinds

    def _is_settled(self) -> bool:
        return len(self._endings) == len(self.hosts) and self._has_cause()

    def _ask_for_stacks(self) -> None:
        self._stacks = {}
        self._asked = set(self._busy)
        self._stacks_taken.clear()
        self.tell_all("stacks")

    async def _until(self, condition: Callable[[], bool], timeout_s: float | None = None) -> None:
        """Take in messages until `condition` holds, time is up, or no rank is left anywhere."""
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        while self._busy and not condition():
            left_s = None if deadline is None else deadline - time.monotonic()
            if left_s is not None and left_s <= 0:
                return
            getting = asyncio.ensure_future(self._lead.inbox.get())
            await asyncio.wait([getting], timeout=left_s)
            if not getting.cancel():
                self._take(*getting.result())

    def _take(self, peer: Peer, message: Message) -> None:
        kind, (host, token) = message["kind"], (peer.member.host, peer.member.token)
        if token not in self._lead.ranks:
            peer.link.close()  # it came as the roll call closed
        elif kind == "ending":
            ending = RankExit(*message["ending"])
            self._endings[ending.rank] = ending
            self._kinds.add(ending.kind)
        elif kind == "idle":
            self._busy.discard(token)
        elif kind == "stacks":
            self._stacks |= dict(message["stacks"])
            self._asked.discard(token)
            if not self._asked:
                self._stacks_taken.set()
        elif kind == "requeue":
            self._requeue = True
        elif kind == "signalled":
            self._take_signal(message["number"], host, message["again"])
        elif kind in ("lost", "broken"):
            silence = f"no answer to {self._lead.peers[0].member.host} for {SILENCE_S} s"
            how = message.get("how") or (silence if message["silent"] else "its agent died")
            self._losses.setdefault(token, NodeLoss(host, self._lead.ranks[token], how))
            if kind == "lost":
                self._busy.discard(token)
                self._asked.discard(token)

    def _take_signal(self, number: int, host: str, again: bool) -> None:
        self._forced |= again and number == signal.SIGINT
        if number not in WARNING_SIGNALS:
            self._signalled = self._signalled or (number, host)
        # Slurm signals every node at once; that is one signal, not many.
        if time.monotonic() - self._relayed_at.get(number, -_SAME_SIGNAL_S) >= _SAME_SIGNAL_S:
            self._relayed_at[number] = time.monotonic()
            self.tell_all("signal", number=number)
