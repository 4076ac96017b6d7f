"""The run, on the lead: its members, its signals and one attempt after another. No I/O."""

import math
import signal
from collections.abc import Mapping, Sequence

from ddplaunch import protocol
from ddplaunch.lead import events
from ddplaunch.lead.attempt import Attempt, Limits, Node, Phase
from ddplaunch.lead.events import Effect, Event, Say
from ddplaunch.plan.assign import Site, assign
from ddplaunch.plan.members import Member
from ddplaunch.plan.next_step import Situation, next_step
from ddplaunch.protocol import RankStack
from ddplaunch.ranges import compress_hosts, ranks_named
from ddplaunch.runs.result import AttemptResult, Failure, RunResult

SAME_SIGNAL_S = 2  # a scheduler signals every node at once; that is one signal, not many
_QUERY_S = 5
_LAST_STACKS_S = 1
_REPORT_BEFORE_KILL_S, _REQUEUE_BEFORE_KILL_S = 4, 8


class Run:
    """Give it each event, and a Tick at its `deadline`; carry out what `take_effects` returns."""

    def __init__(
        self, members: Sequence[Member], site: Site, limits: Limits, now: float, epoch_s: float
    ) -> None:
        """`now` is on a clock that never jumps; `epoch_s` added to it gives the time of day."""
        self.result: RunResult | None = None
        self._members = {member.token: member for member in members}
        self._lead = members[0]
        self._site, self._limits, self._now, self._epoch_s = site, limits, now, epoch_s
        self._effects: list[Effect] = []
        self._attempts: list[AttemptResult] = []
        self._lost: dict[str, bool] = {}  # whether each fell silent
        self._heard_since_loss: set[str] = set()
        self._named_slow: set[int] = set()
        self._progressed = self._expects_kill = False
        self._passed_at: dict[int, float] = {}
        self._remind_at = self._report_at = math.inf
        self.attempt = self._new_attempt()

    def take_effects(self) -> list[Effect]:
        effects = self._effects.copy()
        self._effects.clear()
        return effects

    @property
    def deadline(self) -> float:
        return min(self.attempt.deadline, self._remind_at, self._report_at)

    def handle(self, event: Event, now: float, node: str = "") -> None:
        if self.result is not None or node in self._lost:
            return
        self._now = now
        self.attempt.set_time(now)
        self._take(event, node)
        if now >= self._remind_at:
            self._remind_at = math.inf
            self.attempt.ask_for_stacks(_QUERY_S, self._remind)
        if now >= self._report_at:
            self._report_at = math.inf
            self.attempt.ask_for_stacks(_LAST_STACKS_S, self._report_before_kill)
        self.attempt.advance()
        if self.attempt.phase is Phase.OVER:
            self._conclude_attempt()

    def _take(self, event: Event, node: str) -> None:
        attempt = self.attempt
        match event:
            case events.Tick():
                pass
            case protocol.Signalled(number, again):
                self._take_signal(number, again, self._members[node].host)
            case protocol.Lost(silent):
                self._lost[node] = silent
                silence = f"no answer to {self._lead.host} for {self._limits.silence_s:g} s"
                attempt.lose(node, silence if silent else "its agent died")
            case events.KillExpected() if self._expects_kill:
                pass  # Slurm may repeat its TERM, which does not put off its KILL
            case events.KillExpected(after_s):
                self._expects_kill = True
                termed_at = self._passed_at.get(signal.SIGTERM, self._now)
                self._report_at = termed_at + max(after_s - _REPORT_BEFORE_KILL_S, after_s / 2)
                self._remind_at = math.inf
                if "time-limit" in self._limits.requeue_on:
                    attempt.end_by(termed_at + max(after_s - _REQUEUE_BEFORE_KILL_S, 0))
            case events.OutOfTime():
                self._emit(Say("the job's time is nearly over; stopping the ranks for a requeue"))
                attempt.wants_requeue = True
                self._take_signal(signal.SIGTERM, False, self._lead.host)
            case events.StacksWanted(query, full):
                attempt.ask_for_stacks(
                    _QUERY_S,
                    lambda stacks: self._emit(events.Answer(query, attempt.describe(stacks, full))),
                )
            case _ if event.attempt == attempt.number:
                if self._lost:
                    self._heard_since_loss.add(node)
                attempt.hear(node, event)
                self._name_slow_ranks()

    def _name_slow_ranks(self) -> None:
        slow, hosts = self.attempt.slow, self.attempt.hosts
        if ranks := sorted(slow.keys() - self._named_slow):
            self._named_slow.update(ranks)
            who = f"{ranks_named(ranks)} on {compress_hosts(hosts[rank] for rank in ranks)}"
            lost = f"{max(slow[rank] for rank in ranks):.0%} of the time"
            verb = "are" if ranks[1:] else "is"
            self._emit(
                Say(f"warning: {who} {verb} steadily slower than the rest, which costs {lost}")
            )

    def _emit(self, effect: Effect) -> None:
        self._effects.append(effect)

    def _take_signal(self, number: int, again: bool, host: str) -> None:
        if again and number == signal.SIGINT:
            self.attempt.force()
        if self._now - self._passed_at.get(number, -math.inf) >= SAME_SIGNAL_S:
            if number == signal.SIGTERM and number not in self._passed_at:
                self._remind_at = self._now + self._limits.shutdown_s
            self._passed_at[number] = self._now
            self.attempt.pass_signal(number, host)

    def _remind(self, stacks: Mapping[int, RankStack]) -> None:
        """TERM has no deadline of ours while no rank fails: the script may be saving."""
        if self.attempt.phase is Phase.RUNNING:
            places = "; ".join(self.attempt.describe(stacks)[:3])
            self._emit(Say(f"still running {self._limits.shutdown_s:g} s after SIGTERM: {places}"))

    def _report_before_kill(self, stacks: Mapping[int, RankStack]) -> None:
        if self.attempt.phase is not Phase.OVER and (failure := self._failure(stacks)):
            if stacks:
                note = f"the job is about to be killed, with {ranks_named(stacks)} still running"
                failure = failure._replace(notes=[note, *failure.notes])
            attempts = [*self._attempts, self._record(failure)]
            result = RunResult(failure.status, False, self._site.run_id, attempts)
            self._emit(events.AboutToBeKilled(result))

    def _new_attempt(self) -> Attempt:
        members = list(self._members.values())
        nodes = {
            member.token: Node(member.host, assignment)
            for member, assignment in zip(members, assign(members, self._site), strict=True)
        }
        return Attempt(len(self._attempts), nodes, self._limits, self._emit, self._now)

    def _conclude_attempt(self) -> None:
        attempt, failure = self.attempt, self._failure()
        self._attempts.append(self._record(failure))
        self._progressed |= attempt.progressed
        restarts_left = self._limits.max_restarts - attempt.number
        situation = Situation(
            failure=failure.kind if failure else None,
            wants_requeue=attempt.wants_requeue,
            signals=attempt.signal_numbers,
            nodes_ready=not self._lost and not attempt.busy,
            restarts_left=restarts_left,
            requeue_on=self._limits.requeue_on,
        )
        step = next_step(situation)
        if step == "restart":
            self._emit(events.Restarting(self._attempts[-1]))
            self._emit(Say(f"restart {len(self._attempts)} of {self._limits.max_restarts}"))
            self.attempt = self._new_attempt()
            return
        if next_step(situation._replace(nodes_ready=True)) == "restart":
            self._emit(Say("no restart: it needs every node, with the old ranks gone"))
        self.result = RunResult(
            status=failure.status if failure else 0,
            requeue=step == "requeue",
            run_id=self._site.run_id,
            attempts=self._attempts,
            terminated=signal.SIGTERM in attempt.signal_numbers,
            progressed=self._progressed,
            restarts=attempt.number,
        )

    def _record(self, failure: Failure | None) -> AttemptResult:
        attempt = self.attempt
        started_at, ended_at = (
            round(t + self._epoch_s, 3) for t in (attempt.started_at, self._now)
        )
        hosts = [attempt.hosts[rank] for rank in sorted(attempt.hosts)]
        return AttemptResult(started_at, ended_at, hosts, failure, attempt.cut_off)

    def _failure(self, stacks: Mapping[int, RankStack] | None = None) -> Failure | None:
        """When every other node falls silent at once, it is the lead that was cut off."""
        lead = self._lead
        others = [member for member in self._members.values() if member.host != lead.host]
        # Our order to stop sets a silent link's clock back, so its loss may not be known yet.
        mute = self.attempt.busy - self._heard_since_loss
        all_silent = all(self._lost.get(each.token, each.token in mute) for each in others)
        if all_silent and len({member.host for member in others}) > 1:
            self.attempt.blame_host(
                lead.host, f"it reached no other node for {self._limits.silence_s:g} s"
            )
        return self.attempt.failure(stacks)
