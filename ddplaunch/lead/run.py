"""This module tracks a run's members, signals and attempts on the lead. It has no I/O."""

import math
import signal
from collections.abc import Mapping, Sequence
from typing import Literal

from ddplaunch.base.options import Recovery
from ddplaunch.base.processes import WARNING_SIGNALS
from ddplaunch.base.ranges import compress_hosts, ranks_named
from ddplaunch.comms import protocol
from ddplaunch.comms.protocol import RankStack
from ddplaunch.lead import events
from ddplaunch.lead.attempt_state import Attempt, Node, Phase
from ddplaunch.lead.changes import NodeChanges
from ddplaunch.lead.events import Effect, Event, Say
from ddplaunch.lead.membership import Membership, NodeSelection
from ddplaunch.plan.assign import Site
from ddplaunch.plan.requeue import RequeueFacts, decide
from ddplaunch.report.result import AttemptResult, Failure, NodeEvent, RunResult

Step = Literal["finish", "restart", "change nodes", "requeue"]
SAME_SIGNAL_S = 2  # A scheduler signals every node at once, which counts as one signal.
_QUERY_S = 5
_LAST_STACKS_S = 1
_REPORT_BEFORE_KILL_S, _REQUEUE_BEFORE_KILL_S = 4, 8


def next_step(
    facts: RequeueFacts, nodes_ready: bool, restarts_left: int, other_nodes_help: bool = False
) -> Step:
    """Decide what follows an attempt.

    `nodes_ready` says that there are enough nodes, and all have ended this attempt's ranks.
    `other_nodes_help` says that the attempt ended for a node that is to leave or join.
    """
    reason, may_go_on = decide(facts), nodes_ready and not facts.signals
    if may_go_on and other_nodes_help:
        return "change nodes"
    if reason == "asked":
        return "requeue"
    if may_go_on and facts.failure not in (None, "refused", "check") and restarts_left > 0:
        return "restart"
    return "requeue" if reason else "finish"


class Run:
    """The lead's state machine for a whole run.

    Give it each event, and a Tick at its `deadline`. Then carry out what `take_effects` returns.
    """

    def __init__(
        self,
        membership: Membership,
        site: Site,
        recovery: Recovery,
        now: float,
        epoch_s: float,
        grace_s: float | None = None,  # for stopping after TERM, if not the shutdown timeout
        hosts_may_leave: bool = False,  # a signal to one host is meant for that host alone
    ) -> None:
        """Begin the first attempt. `now` is monotonic, and `now + epoch_s` is the time of day."""
        self.result: RunResult | None = None
        self._membership, self._hosts_may_leave = membership, hosts_may_leave
        self._grace_s = grace_s or recovery.shutdown_timeout
        self._changes = NodeChanges(membership, recovery, self._emit, self._note)
        self._site, self._recovery, self._now, self._epoch_s = site, recovery, now, epoch_s
        self._effects: list[Effect] = []
        self._attempts: list[AttemptResult] = []
        self._events: list[NodeEvent] = []
        self._restarts = 0
        self._named_slow: set[int] = set()
        self._progressed = self._expects_kill = False
        self._passed_at: dict[int, float] = {}
        self._remind_at = self._report_at = math.inf
        self.attempt = self._new_attempt()

    def take_effects(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects

    @property
    def deadline(self) -> float:
        return min(self.attempt.deadline, self._changes.deadline, self._remind_at, self._report_at)

    def handle(self, event: Event, now: float, node: str = "") -> None:
        if self.result is not None or node in self._membership.gone:
            return
        self._now = self.attempt.now = now
        self._take(event, node)
        if now >= self._remind_at:
            self._remind_at = math.inf
            self.attempt.ask_for_stacks(_QUERY_S, self._remind)
        if now >= self._report_at:
            self._report_at = math.inf
            self.attempt.ask_for_stacks(_LAST_STACKS_S, self._report_before_kill, has_failed=True)
        if now >= self._changes.deadline:
            self._changes.judge_contact(self.attempt, reached=False)
        self._changes.grow(self.attempt)
        self.attempt.advance()
        if self.attempt.phase is Phase.OVER:
            self._conclude_attempt()

    def _take(self, event: Event, node: str) -> None:
        attempt = self.attempt
        match event:
            case events.Tick():
                pass
            case protocol.Signalled(number, again):
                stops_one_host = self._hosts_may_leave and number not in WARNING_SIGNALS
                if not (stops_one_host and self._changes.takes_alone(node, number)):
                    self._take_signal(number, again, self._membership.members[node].host)
            case protocol.Lost():
                self._changes.lose(attempt, node, event, self._now)
            case events.Contact(reached):
                self._changes.judge_contact(attempt, reached)
            case protocol.Admitted(member, site):
                self._site = site
                self._changes.admit(member)
                part = self._membership.assignments(site)[member.token]
                self._emit(events.Send(member.token, protocol.Wait(part)))
            case protocol.Loaded(gpu_fault):
                self._changes.note_loaded(node, gpu_fault)
            case events.KillExpected() if self._expects_kill:
                pass  # Slurm may repeat its TERM, which does not put off its KILL.
            case events.KillExpected(after_s):
                self._expects_kill = True
                termed_at = self._passed_at.get(signal.SIGTERM, self._now)
                self._report_at = termed_at + max(after_s - _REPORT_BEFORE_KILL_S, after_s / 2)
                self._remind_at = math.inf
                if "time-limit" in self._recovery.requeue_on:
                    attempt.end_by(termed_at + max(after_s - _REQUEUE_BEFORE_KILL_S, 0))
            case protocol.OutOfTime():
                self._emit(Say("the job's time is nearly over; stopping the ranks for a requeue"))
                attempt.wants_requeue = True
                self._take(protocol.Signalled(signal.SIGTERM), self._membership.lead.token)
            case events.StacksWanted(query, full):
                attempt.ask_for_stacks(
                    _QUERY_S,
                    lambda stacks: self._emit(events.Answer(query, attempt.describe(stacks, full))),
                )
            case _ if event.attempt == attempt.number:
                attempt.hear(node, event)
                self._name_slow_ranks()

    def _name_slow_ranks(self) -> None:
        slow, hosts = self.attempt.slow, self.attempt.hosts
        if ranks := sorted(slow.keys() - self._named_slow):
            self._named_slow.update(ranks)
            who = f"{ranks_named(ranks)} on {compress_hosts(hosts[rank] for rank in ranks)}"
            lost = f"{max(slow[rank] for rank in ranks):.0%} of the time"
            verb = "are" if len(ranks) > 1 else "is"
            self._emit(
                Say(f"warning: {who} {verb} steadily slower than the rest, which costs {lost}")
            )

    def _emit(self, effect: Effect) -> None:
        self._effects.append(effect)

    def _note(self, text: str) -> None:
        self._events.append(NodeEvent(self._time_of_day(self._now), text))
        self._emit(Say(text))

    def _take_signal(self, number: int, again: bool, host: str) -> None:
        if again and number == signal.SIGINT:
            self.attempt.is_forced = True
        if self._now - self._passed_at.get(number, -math.inf) >= SAME_SIGNAL_S:
            if number == signal.SIGTERM and number not in self._passed_at:
                self._remind_at = self._now + self._recovery.shutdown_timeout
            self._passed_at[number] = self._now
            self.attempt.pass_signal(number, host)

    def _remind(self, stacks: Mapping[int, RankStack]) -> None:
        """Say where the ranks are after TERM. We set no deadline, as the script may be saving."""
        if self.attempt.phase is Phase.RUNNING:
            places = "; ".join(self.attempt.describe(stacks)[:3])
            self._emit(
                Say(f"still running {self._recovery.shutdown_timeout:g} s after SIGTERM: {places}")
            )

    def _report_before_kill(self, stacks: Mapping[int, RankStack]) -> None:
        if self.attempt.phase is not Phase.OVER and (failure := self.attempt.failure(stacks)):
            if stacks:
                note = f"the job is about to be killed, with {ranks_named(stacks)} still running"
                failure = failure._replace(notes=[note, *failure.notes])
            attempts = [*self._attempts, self._record(failure)]
            self._emit(events.AboutToBeKilled(self._result_of(attempts)))

    def _new_attempt(self) -> Attempt:
        number, nodes = len(self._attempts), {}
        for token, part in self._membership.assignments(self._site).items():
            if part.layout.ranks:
                nodes[token] = Node(self._membership.members[token].host, part)
            else:
                self._emit(events.Send(token, protocol.Wait(part)))
        recovery = self._recovery._replace(
            max_restarts=self._recovery.max_restarts - self._restarts
        )
        return Attempt(number, nodes, recovery, self._grace_s, self._emit, self._now)

    def _conclude_attempt(self) -> None:
        attempt, changes = self.attempt, self._changes
        failure = changes.explain(attempt.failure())
        self._attempts.append(self._record(failure))
        self._progressed |= attempt.progressed
        selection, helps = changes.propose(attempt, failure)
        facts = RequeueFacts(
            requeue_on=self._recovery.requeue_on,
            failure=failure.kind if failure else None,
            asked=attempt.wants_requeue,
            signals=() if changes.leavers() else attempt.signal_numbers,
        )
        nodes_ready = bool(selection) and not attempt.busy
        restarts_left = self._recovery.max_restarts - self._restarts
        step = next_step(facts, nodes_ready, restarts_left, other_nodes_help=helps)
        if selection and step in ("restart", "change nodes"):
            self._go_on(selection, is_restart=step == "restart")
            return
        if not selection and not facts.signals and failure and (why := changes.why_too_few()):
            self._emit(Say(f"the run cannot go on: {why}"))
        elif next_step(facts, nodes_ready=True, restarts_left=restarts_left) == "restart":
            self._emit(Say("no restart: it needs every node, with the old ranks gone"))
        self.result = self._result_of(self._attempts)._replace(
            requeue=step == "requeue",
            terminated=signal.SIGTERM in attempt.signal_numbers,
            summaries=[attempt.judge.summary()] if attempt.judge and not failure else [],
            leave_out=changes.hosts_to_leave_out(failure),
        )

    def _go_on(self, selection: NodeSelection, is_restart: bool) -> None:
        if is_restart:
            self._restarts += 1
        # Otherwise the node event's own line is enough.
        is_fault = is_restart or bool(self._changes.swapped)
        self._emit(events.GoingOn(self._result_of(self._attempts), is_fault))
        if is_restart:
            self._emit(Say(f"restart {self._restarts} of {self._recovery.max_restarts}"))
        self._changes.adopt(selection)
        self._passed_at = {n: at for n, at in self._passed_at.items() if n in WARNING_SIGNALS}
        self._remind_at = math.inf
        self.attempt = self._new_attempt()

    def _result_of(self, attempts: Sequence[AttemptResult]) -> RunResult:
        failure, whole_s = attempts[-1].failure, attempts[-1].ended_at - attempts[0].started_at
        was_disturbed = self._events or (self._restarts and self._recovery.outlives_nodes)
        share = sum(each.training_s for each in attempts) / max(whole_s, 1e-3)
        return RunResult(
            status=failure.status if failure else 0,
            run_id=self._site.run_id,
            attempts=list(attempts),
            progressed=self._progressed,
            warned=not self._passed_at.keys().isdisjoint(WARNING_SIGNALS),
            restarts=self._restarts,
            events=list(self._events),
            training_share=round(share, 4) if was_disturbed else None,
        )

    def _record(self, failure: Failure | None) -> AttemptResult:
        attempt = self.attempt
        return AttemptResult(
            started_at=self._time_of_day(attempt.started_at),
            ended_at=self._time_of_day(self._now),
            hosts=[attempt.hosts[rank] for rank in sorted(attempt.hosts)],
            failure=failure,
            cut_off=attempt.cut_off,
            training_s=round(attempt.stalls.training_s, 3),
        )

    def _time_of_day(self, when: float) -> float:
        return round(when + self._epoch_s, 3)
