"""What the run does when a node is lost, keeps failing, leaves or comes. No I/O and no clock."""

import math
import re
from collections.abc import Callable, Mapping, Sequence

from ddplaunch.base.processes import signal_name
from ddplaunch.base.ranges import compress_hosts
from ddplaunch.comms import protocol
from ddplaunch.lead.attempt_state import Attempt, Limits
from ddplaunch.lead.events import CheckContact, Effect, Send
from ddplaunch.lead.membership import Lineup, Roster
from ddplaunch.plan.members import Member
from ddplaunch.report.result import Failure, NodesLost, RunResult

_CONTACT_S = 300  # longer than the scheduler's commands may take
_UPSET = ("stopped", "communication", "early exit")


# In the words of CUDA, NCCL and HIP. An illegal access or a failed assert is the script's own.
_GPU_FAULT = re.compile(
    r"uncorrectable (ECC|NVLink)|ECC error|\bXid\b|fallen off the bus|GPU is lost|GPU Hang"
    r"|unspecified launch failure|CUDA (error: )?unknown error|busy or unavailable"
    r"|GPU requires reset|hardware (stack )?error|cudaError(ECC|Nvlink|Contained)",
    re.IGNORECASE,
)
_TOGETHER_S = 5


def suspect(failure: Failure | None, owners: Mapping[int, str]) -> str | None:
    """The one node on which a crash, a hang or a GPU's error is blamed. `owners` is by rank."""
    if failure is None or failure.hint in ("node memory", "early return"):  # as on any node
        return None
    words = f"{failure.summary}\n{failure.trace.text if failure.trace else ''}"
    is_its_own = failure.kind in ("signal", "hang", "helper") or _GPU_FAULT.search(words)
    nodes = {owners[rank] for rank in failure.ranks}
    return nodes.pop() if is_its_own and len(nodes) == 1 else None


class Silences:
    """When all other hosts fall silent at once, it may be the lead that was cut off."""

    def __init__(self) -> None:
        self._recent: dict[str, float] = {}

    def note(self, host: str, now: float) -> None:
        self._recent = {h: at for h, at in self._recent.items() if at > now - _TOGETHER_S}
        self._recent[host] = now

    def forget(self) -> None:
        self._recent.clear()

    @property
    def hosts(self) -> int:
        """How many fell silent together with the last."""
        return len(self._recent)


def _named(members: Sequence[Member]) -> str:
    return compress_hosts(member.host for member in members)


def _counted(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"


class NodeChanges:
    def __init__(
        self,
        roster: Roster,
        limits: Limits,
        emit: Callable[[Effect], None],
        note: Callable[[str], None],
    ) -> None:
        """`note` is given one line for each event."""
        self._roster, self._limits, self._emit, self._note = roster, limits, emit, note
        self.deadline = math.inf  # for the answer to CheckContact
        self._silences = Silences()
        self._is_cut_off = False
        self._last_suspect: str | None = None
        # These last for one attempt.
        self._lost: dict[str, str] = {}  # how, by token
        self._signalled: dict[str, int] = {}
        self._making_way_for: Sequence[Member] = ()
        self._swapped: str | None = None

    # While an attempt runs

    def lose(self, attempt: Attempt, node: str, lost: protocol.Lost, now: float) -> None:
        roster, member = self._roster, self._roster.members[node]
        silence = f"no answer to {roster.lead.host} for {self._limits.silence_s:g} s"
        how = silence if lost.silent else "its agent died"
        roster.gone.add(node)
        if roster.is_active(node):
            self._lost[node] = how
            attempt.lose(node, how, lost.fence_s)
        else:
            self._note(f"{member.host} was lost while it waited: {how}; {self._spares_left()}")
        self._tell_shell([member], run_goes_on=not self._lost)
        if lost.silent:
            self._silences.note(member.host, now)
            if not self._limits.fences:
                self.judge_contact(attempt, None)
            elif self._silences.hosts > 1 or self._is_alone():
                # The scheduler would start the job elsewhere, beside the part that we had kept.
                attempt.is_held, self.deadline = True, now + _CONTACT_S
                self._emit(CheckContact())

    def judge_contact(self, attempt: Attempt, reached: bool | None) -> None:
        attempt.is_held, self.deadline = False, math.inf
        seems_cut_off = self._is_alone() and self._silences.hosts > 1 and not self._roster.lineup()
        if reached is False or (reached is None and seems_cut_off):
            self._is_cut_off = True
            whom = "no other node" if self._is_alone() else "neither the scheduler nor all nodes"
            attempt.blame_lead(f"it reached {whom} for {self._limits.silence_s:g} s")

    def admit(self, member: Member) -> None:
        self._roster.admit(member)
        if len(self._roster.spares) > self._roster.room:
            self._note(f"{member.host} has joined, and waits as a spare")

    def grow(self, attempt: Attempt) -> None:
        if (newcomers := self._roster.newcomers()) and attempt.make_way():
            self._making_way_for = newcomers

    def takes_alone(self, node: str, number: int) -> bool:
        """For a signal that stops a host. True if it is a spare's, which just leaves."""
        if not self._limits.hosts_may_leave:
            return False
        if self._roster.is_active(node):
            self._signalled[node] = number
            return False
        host = self._dismiss(node, number)
        self._note(f"{host} has left, on {signal_name(number)}; {self._spares_left()}")
        return True

    # When it is over

    def explain(self, failure: Failure | None) -> Failure | None:
        if failure and failure.kind == "lost node" and self._limits.fences:
            return failure._replace(hint="bad node")  # the options need no naming
        # Ranks that we stop to make way upset one another.
        if self._making_way_for and failure and failure.kind in _UPSET:
            summary = f"the ranks were stopped, so that {_named(self._making_way_for)} could join"
            return Failure("stopped", 1, [], [], summary)
        return failure

    def propose(self, attempt: Attempt, failure: Failure | None) -> tuple[Lineup | None, bool]:
        """The next attempt's nodes, and whether they are the answer to this one's end."""
        roster, last = self._roster, self._last_suspect
        self._last_suspect = blamed = suspect(failure, attempt.owners)
        if self._is_cut_off:
            return None, False
        if self.leavers():
            return roster.lineup(self._signalled), True
        if blamed and blamed == last and blamed != roster.lead.token:
            lineup = roster.lineup([blamed])
            if lineup and len(lineup.active) >= len(roster.active):
                self._swapped = blamed
                return lineup, True
        made_way = bool(self._making_way_for and failure and failure.kind == "stopped")
        return roster.lineup(), made_way or bool(failure and failure.kind == "lost node")

    def leavers(self) -> bool:
        """Whether the signals were meant for hosts that the run can do without."""
        nodes, roster = self._signalled, self._roster
        return bool(nodes) and roster.lead.token not in nodes and bool(roster.lineup(nodes))

    @property
    def swaps(self) -> bool:
        return self._swapped is not None

    def adopt(self, lineup: Lineup) -> None:
        members = self._roster.members
        causes = [f"{members[node].host} was lost: {how}" for node, how in self._lost.items()]
        causes += [
            f"{self._dismiss(node, number)} has left, on {signal_name(number)}"
            for node, number in self._signalled.items()
            if node not in self._lost
        ]
        if self._swapped:
            causes.append(f"{members[self._swapped].host} was blamed twice in a row")
        if self._lost:
            self._tell_shell([], run_goes_on=True)
        outcomes = self._outcomes(lineup)
        self._roster.adopt(lineup)
        if causes or outcomes:
            self._note("; ".join([*causes, *outcomes]))
        self._silences.forget()
        self._lost, self._signalled, self._making_way_for, self._swapped = {}, {}, (), None

    def lost_hosts(self) -> list[str]:
        roster = self._roster
        nodes = [roster.lead.token] if self._is_cut_off else sorted(roster.gone)
        return sorted({roster.members[node].host for node in nodes})

    def why_no_lineup(self) -> str:
        if not self._roster.renumbers or self._is_cut_off:
            return ""
        spares = self._roster.spares
        no_spare = f"{_named(spares)} would run other ranks" if spares else "no spare is left"
        return f"{no_spare}, and it needs {_counted(self._roster.count.least, 'node')}"

    def _outcomes(self, lineup: Lineup) -> list[str]:
        outcomes = []
        if stand_ins := lineup.stand_ins:
            outcomes.append(f"{_named(stand_ins)} {'take' if stand_ins[1:] else 'takes'} over")
        if added := lineup.added:
            outcomes.append(f"{_named(added)} {'have' if added[1:] else 'has'} joined")
        if added or len(lineup.active) != len(self._roster.active):
            ranks = _counted(sum(len(member.gpus) for member in lineup.active), "rank")
            outcomes.append(f"going on with {ranks} on {_counted(len(lineup.active), 'node')}")
        return outcomes

    def _dismiss(self, node: str, number: int) -> str:
        host = self._roster.members[node].host
        self._roster.gone.add(node)
        self._tell_shell([self._roster.members[node]], run_goes_on=True)
        error = f"{signal_name(number)} took {host} out of the run. Start it again to rejoin."
        self._emit(Send(node, protocol.End(RunResult(128 + number, error=error))))
        return host

    def _tell_shell(self, members: Sequence[Member], run_goes_on: bool) -> None:
        tasks = [member.writer for member in members]
        self._emit(NodesLost([member.host for member in members], tasks, run_goes_on))

    def _spares_left(self) -> str:
        return f"{_counted(len(self._roster.spares), 'spare')} left"

    def _is_alone(self) -> bool:
        roster = self._roster
        here = roster.lead.host
        return all(m.host == here or m.token in roster.gone for m in roster.members.values())
