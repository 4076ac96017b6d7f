"""This module runs one attempt on the lead, as a state machine with no I/O and no clock.

An attempt is thrown away when it is over, so none of its state reaches the next one.
"""

import enum
import math
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ddplaunch.base.options import Recovery
from ddplaunch.base.processes import INTERRUPT_SIGNALS, KILL_GRACE_S, WARNING_SIGNALS
from ddplaunch.base.ranges import compress_hosts
from ddplaunch.comms import protocol
from ddplaunch.comms.protocol import RankExit, RankStack
from ddplaunch.lead.blame import (
    OWN_FAULTS,
    Evidence,
    NodeFault,
    OutsideSignal,
    blame,
    finding,
    stall,
)
from ddplaunch.lead.events import Effect, Say, Send
from ddplaunch.lead.progress import StallDetector, Stragglers
from ddplaunch.lead.stack_groups import StackRequests, group_live_stacks
from ddplaunch.plan.assign import Assignment
from ddplaunch.report.result import CutOff, Failure
from ddplaunch.report.text import describe_stall

if TYPE_CHECKING:
    from ddplaunch.lead.verify import Judge

_COLLECT_S = 0.2  # to wait for the same error from other ranks
_SEEK_CAUSE_S = 0.5  # to wait for the error behind a communication error
_STACKS_S = 1.5
_PREPARE_S = 30
_NOTICE_S = 1  # before we say why Ctrl-C has not ended the job yet
REAP_S = 10  # after KILL, for a node to confirm that its ranks are gone
RESTART_REAP_S = 300  # if a restart depends on it: freeing pinned memory can take long


class Phase(enum.Enum):
    PREPARING = "the last attempt's store is being dropped"
    RUNNING = "no rank has failed"
    COLLECTING = "one has, and the evidence is coming in"
    GRACE = "the ranks have had a signal from outside, and may stop by themselves"
    TAKING_STACKS = "the ranks that still run are asked where they stand"
    STOPPING = "the agents are ending their ranks"
    FENCING = "a lost node may not have killed its ranks yet"
    OVER = "nothing of it runs, or the rest has been given up"


class Node(NamedTuple):
    host: str
    assignment: Assignment


class Attempt:
    """One try at running all the ranks, from their start until they are gone."""

    def __init__(
        self,
        number: int,
        nodes: Mapping[str, Node],
        recovery: Recovery,
        grace_s: float,
        emit: Callable[[Effect], None],
        now: float,
    ) -> None:
        """Begin the attempt. The first of `nodes` is the lead's own, which has the store.

        `recovery` has only the restarts that are left. `grace_s` is for stopping after TERM.
        """
        self.owners = {r: t for t, node in nodes.items() for r in node.assignment.layout.ranks}
        self.number, self.phase, self.started_at = number, Phase.PREPARING, now
        self.hosts = {rank: nodes[token].host for rank, token in self.owners.items()}
        self.busy = set(nodes)  # the nodes on which this attempt may still have processes
        self.wants_requeue = False
        self.signals: list[OutsideSignal] = []
        self.cut_off: list[CutOff] = []
        self._nodes, self._recovery, self._emit, self.now = nodes, recovery, emit, now
        self._grace_s = grace_s
        self._since = now  # when this phase began
        self._exits: dict[int, RankExit] = {}
        self._kinds: set[str] = set()
        self._losses: dict[str, NodeFault] = {}
        self._helper_faults: list[NodeFault] = []
        self._requests = StackRequests()
        self._stacks: Mapping[int, RankStack] | None = None  # from the moment of failure
        self._unsent_signals: list[int] = []
        self._grace_until = self._kill_at = self._notice_at = math.inf
        self.is_forced = False  # A second Ctrl-C has asked us to stop waiting for the ranks.
        self._confirming_stall = False
        self._saved_on: set[int] = set()
        self.stalls, self._stalled_s = StallDetector(recovery.stall_timeout, now), 0.0
        self._stragglers = Stragglers(self.hosts, now)
        self.slow: dict[int, float] = {}  # by rank, the share of the time that it costs the others
        self._end_by, self._fenced_at = math.inf, now
        self.is_held = False  # True while the attempt must not end
        self.judge: Judge | None = None
        if recovery.verify:
            from ddplaunch.lead import verify  # Only --verify loads it.

            self.judge = verify.Judge(self.hosts.keys(), recovery.verify_skip)
        if number:
            emit(Send(next(iter(nodes)), protocol.DropStore(number)))
        else:
            self._start()

    # These methods take in events. The caller follows each with `advance`.

    def hear(self, node: str, news: protocol.AttemptNews) -> None:
        match news:
            case protocol.StoreDropped() if self.phase is Phase.PREPARING:
                self._start()
            case protocol.RankEnded(_, exit):
                self._exits[exit.rank] = exit
                self._kinds.add(exit.kind)
            case protocol.Progress(_, trained, shares):
                self.stalls.note_progress(trained, self.now)
                self.slow |= self._stragglers.take(shares, self.now)
            case protocol.Observed(_, rank, observation) if self.judge:
                self.judge.take(rank, observation)
            case protocol.SavesOn(_, numbers):
                self._saved_on.update(numbers)
            case protocol.WantsRequeue():
                self.wants_requeue = True
            case protocol.Stacks(_, request, stacks):
                self._requests.take(request, node, stacks)
            case protocol.HelperFailed(_, how):
                self._helper_faults.append(NodeFault(self._ranks_of(node), how))
            case protocol.Done(_, cut_off):
                self.cut_off += cut_off
                self._leave(node)

    def lose(self, node: str, how: str, fence_s: float) -> None:
        """Record the loss of a node, unless all its ranks had already ended."""
        if node in self.busy:
            self._losses[node] = NodeFault(self._ranks_of(node), how)
            wait_s = fence_s if self._recovery.outlives_nodes else 0
            self._fenced_at = max(self._fenced_at, self.now + wait_s)
            self._leave(node)

    def make_way(self) -> bool:
        """Stop for an attempt with more nodes. Return False if this one is about to end anyway."""
        if self.phase is not Phase.RUNNING or self._exits or self.signals or self._has_cause():
            return False
        self._stop(self._recovery.shutdown_timeout)
        return True

    def blame_lead(self, how: str) -> None:
        """Record that the lead's host was lost, in place of the hosts that seemed to be."""
        host = next(iter(self._nodes.values())).host
        if self._losses or len(self._exits) < len(self.hosts):
            ranks = [rank for rank in self.hosts if self.hosts[rank] == host]
            self._losses = {host: NodeFault(ranks, how)}

    def pass_signal(self, number: int, host: str) -> None:
        if number not in WARNING_SIGNALS and number not in self.signal_numbers:
            self.signals.append(OutsideSignal(number, host))
        if self.phase is Phase.PREPARING:
            self._unsent_signals.append(number)
        # Ranks that are being stopped have had a TERM already.
        elif self.phase is not Phase.STOPPING or number != signal.SIGTERM:
            self._tell_busy(protocol.PassSignal(self.number, number))

    def end_by(self, deadline: float) -> None:
        """Set a time by which signalled ranks must be gone, to leave time for a requeue."""
        self._end_by = min(self._end_by, deadline)

    def ask_for_stacks(
        self,
        patience_s: float,
        then: Callable[[Mapping[int, RankStack]], None],
        has_failed: bool = False,
    ) -> None:
        nodes = set() if self.phase is Phase.PREPARING else self.busy
        request = self._requests.open(nodes, self.now + patience_s, then)
        for node in nodes:
            self._emit(Send(node, protocol.SendStacks(self.number, request, has_failed)))

    # These methods move the attempt from phase to phase.

    def advance(self) -> None:
        while True:
            self._requests.close_finished(self.now)
            before = self.phase
            self._step()
            if self.phase is before:
                return

    @property
    def deadline(self) -> float:
        """Return the next time at which `advance` may act, even if no event arrives."""
        times = [self._requests.deadline, self._notice_at]
        if self.phase is Phase.PREPARING:
            times.append(self._since + _PREPARE_S)
        elif self.phase is Phase.RUNNING:
            times.append(self._end_by)
            if self._is_watched():
                times += [self.stalls.warn_at, self.stalls.fail_at]
        elif self.phase is Phase.COLLECTING:
            times.append(self._collect_until())
        elif self.phase is Phase.GRACE:
            times += [self._grace_until, self._end_by]
        elif self.phase is Phase.STOPPING:
            times.append(self._give_up_at())
        elif self.phase is Phase.FENCING and not self.is_held:
            times.append(self._fenced_at)
        return min(times)

    def _step(self) -> None:
        phase, now = self.phase, self.now
        if phase is Phase.OVER:
            return
        if phase is Phase.FENCING or not self.busy:
            self._end()
        elif phase is Phase.PREPARING:
            self._await_store()
        elif phase is Phase.RUNNING and (self._has_failed() or self._is_interrupted()):
            self._enter(Phase.COLLECTING)
            if not self._has_cause() and not self.signals:
                self._take_stacks()
        elif phase is Phase.RUNNING and now >= self._end_by:
            self._enter(Phase.GRACE)
        elif phase is Phase.RUNNING and self._is_watched():
            self._watch()
        elif phase is Phase.COLLECTING and now >= self._collect_until():
            if self.signals and not self._losses:
                self._begin_grace()
            else:
                self._enter(Phase.TAKING_STACKS)
        elif phase is Phase.GRACE:
            self._wait_out_grace()
        elif phase is Phase.TAKING_STACKS and (self._has_stacks() or self._needs_no_stacks()):
            self._stop(KILL_GRACE_S if self.signals else self._recovery.shutdown_timeout)
        elif phase is Phase.STOPPING:
            self._await_nodes()

    def _enter(self, phase: Phase) -> None:
        self.phase, self._since, self._notice_at = phase, self.now, math.inf

    def _await_store(self) -> None:
        if self.now >= self._since + _PREPARE_S:
            how = f"its last store was still there after {_PREPARE_S} s"
            self._helper_faults.append(NodeFault(self._ranks_of(next(iter(self._nodes))), how))
        if self._has_cause() or self.signals:
            self.busy.clear()  # Nothing has started.
            self._end()

    def _start(self) -> None:
        self._enter(Phase.RUNNING)
        for token, node in self._nodes.items():
            self._emit(Send(token, protocol.Start(self.number, node.assignment)))
        for number in self._unsent_signals:
            self._tell_busy(protocol.PassSignal(self.number, number))

    def _is_watched(self) -> bool:
        """Tell whether the stall detector applies.

        It does not while ranks may be answering a signal, or only their exit handlers are left.
        """
        if not self._recovery.watch:
            return False
        return not (self.signals or self._confirming_stall) and len(self._exits) < len(self.hosts)

    def _watch(self) -> None:
        if self.now >= self.stalls.fail_at:
            self._confirming_stall = True
            self.ask_for_stacks(_STACKS_S, self._confirm_stall, has_failed=True)
        elif self.now >= self.stalls.warn_at:
            self.stalls.has_warned = True
            self.ask_for_stacks(_STACKS_S, self._warn_of_stall)

    def _confirm_stall(self, stacks: Mapping[int, RankStack]) -> None:
        """Fail the attempt if it is still stalled now that the stacks have arrived.

        Progress may have been on its way, as it is after the whole job was suspended.
        """
        self._confirming_stall = False
        if self.phase is Phase.RUNNING and self._is_watched() and self.now >= self.stalls.fail_at:
            self._stalled_s, self._stacks = self.stalls.limit_s, stacks
            self._enter(Phase.TAKING_STACKS)

    def _warn_of_stall(self, stacks: Mapping[int, RankStack]) -> None:
        if self.phase is Phase.RUNNING and self.stalls.warn_at == math.inf:
            evidence = Evidence(self.hosts, list(self._exits.values()), stacks=stacks)
            seconds = round(self.now - self.stalls.last_progress_at)
            self._emit(Say(describe_stall(stall(evidence, seconds))))

    def _collect_until(self) -> float:
        if self._has_cause() and len(self._exits) == len(self.hosts):
            return self._since
        return self._since + (_COLLECT_S if self._has_cause() or self.signals else _SEEK_CAUSE_S)

    def _has_stacks(self) -> bool:
        return self._stacks is not None or self._requests.deadline == math.inf

    def _needs_no_stacks(self) -> bool:
        return bool(self._losses) or (self._has_cause() and not self.signals)

    def _take_stacks(self) -> None:
        def keep(stacks: Mapping[int, RankStack]) -> None:
            self._stacks = stacks

        self._stacks = None
        self.ask_for_stacks(_STACKS_S, keep, has_failed=True)

    def _begin_grace(self) -> None:
        self._enter(Phase.GRACE)
        self._grace_until = self.now + self._grace_s
        if signal.SIGINT in self.signal_numbers:
            self._notice_at = self.now + _NOTICE_S

    def _wait_out_grace(self) -> None:
        shutdown_s = self._recovery.shutdown_timeout
        if self._is_interrupted():
            self._grace_until = min(self._grace_until, self.now + shutdown_s)
        if self.is_forced or self._losses or self.now >= min(self._grace_until, self._end_by):
            self._enter(Phase.TAKING_STACKS)
            self._take_stacks()
        elif self.now >= self._notice_at:
            self._notice_at = math.inf
            self._emit(Say(f"giving the ranks {shutdown_s:g} s to stop; Ctrl-C again ends them"))

    def _stop(self, patience_s: float) -> None:
        term = self.phase is not Phase.STOPPING and signal.SIGTERM not in self.signal_numbers
        self._enter(Phase.STOPPING)
        self._kill_at = self.now + patience_s
        self._notice_at = self._kill_at + REAP_S
        self._tell_busy(protocol.Stop(self.number, term, patience_s))

    def _give_up_at(self) -> float:
        may_restart = self._recovery.outlives_nodes or (
            self._recovery.max_restarts and not self._losses
        )
        reap_s = max(RESTART_REAP_S, self._recovery.node_timeout)
        return self._kill_at + (reap_s if may_restart and not self.signals else REAP_S)

    def _await_nodes(self) -> None:
        if self.is_forced and self._kill_at > self.now + KILL_GRACE_S:
            self._stop(0)
        elif self.now >= self._give_up_at():
            waited_s = self.now - self._kill_at
            self._emit(
                Say(f"warning: {self._busy_ranks()} still there {waited_s:.0f} s after KILL")
            )
            self._end()
        elif self.now >= self._notice_at:
            self._notice_at = math.inf
            self._emit(Say(f"{self._busy_ranks()} slow to go; the restart waits for that"))

    def _end(self) -> None:
        self._enter(Phase.FENCING if self.is_held or self.now < self._fenced_at else Phase.OVER)
        self._requests.close_finished(math.inf)

    def _leave(self, node: str) -> None:
        self.busy.discard(node)
        self._requests.excuse(node)

    def _tell_busy(self, order: protocol.Order) -> None:
        for node in self._nodes:
            if node in self.busy:
                self._emit(Send(node, order))

    def _ranks_of(self, node: str) -> Sequence[int]:
        return self._nodes[node].assignment.layout.ranks

    def _busy_ranks(self) -> str:
        hosts = compress_hosts(self._nodes[node].host for node in sorted(self.busy))
        return f"the processes on {hosts} are"

    def _has_cause(self) -> bool:
        if self.judge and self.judge.finding:
            return True
        return bool(self._losses or self._helper_faults) or not self._kinds.isdisjoint(OWN_FAULTS)

    def _has_failed(self) -> bool:
        return self._has_cause() or bool(self._kinds - {"returned"})

    def _is_interrupted(self) -> bool:
        return not (self.signal_numbers - self._saved_on).isdisjoint(INTERRUPT_SIGNALS)

    # These methods describe the outcome.

    @property
    def signal_numbers(self) -> frozenset[int]:
        return frozenset(each.number for each in self.signals)

    @property
    def progressed(self) -> bool:
        """Tell whether training has come further. Unwatched ranks are assumed to have trained."""
        has_trained = self.stalls.training_since < math.inf
        return has_trained or not self._recovery.watch

    def describe(self, stacks: Mapping[int, RankStack], full: bool = False) -> list[str]:
        running = (rank for rank in self.hosts if rank not in self._exits or rank in stacks)
        return group_live_stacks(stacks, running, self.hosts, full)[0]

    def failure(self, stacks: Mapping[int, RankStack] | None = None) -> Failure | None:
        """Return the failure, or None if every rank returned and every node saw its ranks end."""
        if self.judge and (found := self.judge.finding):
            return finding(Evidence(self.hosts), *found)
        evidence = Evidence(
            hosts=self.hosts,
            exits=list(self._exits.values()),
            losses=list(self._losses.values()),
            helper_faults=self._helper_faults,
            stacks=stacks or self._stacks or {},
            signals=self.signals,
            stalled_s=self._stalled_s,
        )
        is_whole = evidence.finished() == self.hosts.keys() and not self.busy and not self._losses
        return None if is_whole else blame(evidence)
