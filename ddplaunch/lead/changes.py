"""This module handles nodes that are lost, keep failing, leave or join. It has no I/O or clock."""

import math
import re
from collections.abc import Callable, Mapping, Sequence

from ddplaunch.base.options import Recovery
from ddplaunch.base.processes import signal_name
from ddplaunch.base.ranges import compress_hosts, counted
from ddplaunch.comms import protocol
from ddplaunch.lead.attempt_state import Attempt
from ddplaunch.lead.events import CheckContact, Effect, Send
from ddplaunch.lead.membership import Membership, NodeSelection
from ddplaunch.plan.members import Member
from ddplaunch.report.result import Failure, NodesLost, RunResult

_CONTACT_S = 300  # longer than the scheduler's commands may take
_CAUSED_BY_STOPPING = ("stopped", "communication", "early exit")


# A faulty GPU can cause these errors, but so can a script. Only a repeat counts against the node.
_MAYBE_GPU_FAULT = re.compile(
    r"\bXid\b|fallen off the bus|GPU is lost|GPU Hang|unspecified launch failure"
    r"|hardware (stack )?error|ECC error",
    re.IGNORECASE,
)
_TOGETHER_S = 5


def suspect(failure: Failure | None, owners: Mapping[int, str]) -> str | None:
    """Return the one node to blame for a crash, a hang or a GPU error. `owners` is by rank."""
    # Any node would fail so.
    if failure is None or failure.hint in ("node memory", "early return"):
        return None
    words = f"{failure.summary}\n{failure.trace.text if failure.trace else ''}"
    is_its_own = failure.kind in ("signal", "hang", "helper") or _MAYBE_GPU_FAULT.search(words)
    nodes = {owners[rank] for rank in failure.ranks}
    return nodes.pop() if is_its_own and len(nodes) == 1 else None


def _host_list(members: Sequence[Member]) -> str:
    return compress_hosts(member.host for member in members)


class NodeChanges:
    """The changes to a run's nodes during an attempt, and what they mean for the next one."""

    def __init__(
        self,
        membership: Membership,
        recovery: Recovery,
        emit: Callable[[Effect], None],
        note: Callable[[str], None],
    ) -> None:
        """Start with no changes. `note` is called with one line for each event."""
        self._membership, self._recovery, self._emit, self._note = membership, recovery, emit, note
        self.deadline = math.inf  # for the answer to CheckContact
        # These hosts fell silent together. If all did, the lead itself may have been cut off.
        self._silent_at: dict[str, float] = {}
        self._is_cut_off = False
        self._last_suspect: str | None = None
        self._faulty_hosts: set[str] = set()  # those that have been swapped out
        # These last for one attempt.
        self._lost: dict[str, str] = {}  # by token, how each node was lost
        self._signalled: dict[str, int] = {}
        self._making_way_for: Sequence[Member] = ()
        self.swapped: dict[str, str] = {}  # by token, why each node is left out

    # These methods are called while an attempt runs.

    def lose(self, attempt: Attempt, node: str, lost: protocol.Lost, now: float) -> None:
        membership, member = self._membership, self._membership.members[node]
        silence = f"no answer to {membership.lead.host} for {self._recovery.node_timeout:g} s"
        how = silence if lost.silent else "its agent died"
        membership.gone.add(node)
        if membership.is_active(node):
            self._lost[node] = how
            attempt.lose(node, how, lost.fence_s)
        else:
            self._note(f"{member.host} was lost while it waited: {how}; {self._spares_left()}")
        self._tell_outer_launcher([member], run_goes_on=not self._lost)
        if lost.silent:
            self._silent_at = {h: at for h, at in self._silent_at.items() if at > now - _TOGETHER_S}
            self._silent_at[member.host] = now
            if not self._recovery.outlives_nodes:
                self.judge_contact(attempt, None)
            elif len(self._silent_at) > 1 or self._is_alone():
                # The scheduler would start the job elsewhere, beside the part that we had kept.
                attempt.is_held, self.deadline = True, now + _CONTACT_S
                self._emit(CheckContact())

    def judge_contact(self, attempt: Attempt, reached: bool | None) -> None:
        """Decide whether the lead was cut off, given whether it `reached` the scheduler."""
        attempt.is_held, self.deadline = False, math.inf
        seems_cut_off = (
            self._is_alone() and len(self._silent_at) > 1 and not self._membership.select_nodes()
        )
        if reached is False or (reached is None and seems_cut_off):
            self._is_cut_off = True
            whom = "no other node" if self._is_alone() else "neither the scheduler nor all nodes"
            attempt.blame_lead(f"it reached {whom} for {self._recovery.node_timeout:g} s")

    def admit(self, member: Member) -> None:
        self._membership.admit(member)
        if len(self._membership.spares) > self._membership.room:
            self._note(f"{member.host} has joined, and waits as a spare")

    def note_loaded(self, node: str, gpu_fault: str) -> None:
        membership = self._membership
        membership.note_loaded(node, is_fit=not gpu_fault)
        if gpu_fault and not membership.is_active(node):
            host = membership.members[node].host
            self._note(f"{host} cannot be a spare: {gpu_fault}; {self._spares_left()}")

    def grow(self, attempt: Attempt) -> None:
        if (newcomers := self._membership.newcomers()) and attempt.make_way():
            self._making_way_for = newcomers

    def takes_alone(self, node: str, number: int) -> bool:
        """Note a signal that stops a host. Return True if that is a spare, which just leaves."""
        if self._membership.is_active(node):
            self._signalled[node] = number
            return False
        host = self._dismiss(node, number)
        self._note(f"{host} has left, on {signal_name(number)}; {self._spares_left()}")
        return True

    # These methods are called when an attempt is over.

    def explain(self, failure: Failure | None) -> Failure | None:
        """Correct an attempt's failure in the light of the node changes."""
        if failure and failure.kind == "lost node" and self._recovery.outlives_nodes:
            return failure._replace(hint="bad node")  # This hint does not name the options.
        # Ranks that we stop for new nodes cause errors in one another.
        if self._making_way_for and failure and failure.kind in _CAUSED_BY_STOPPING:
            summary = (
                f"the ranks were stopped, so that {_host_list(self._making_way_for)} could join"
            )
            return Failure("stopped", 1, [], [], summary)
        return failure

    def propose(
        self, attempt: Attempt, failure: Failure | None
    ) -> tuple[NodeSelection | None, bool]:
        """Return the next attempt's nodes, and whether they remedy what ended this attempt."""
        membership, last = self._membership, self._last_suspect
        self._last_suspect = blamed = suspect(failure, attempt.owners)
        if self._is_cut_off:
            return None, False
        if self.leavers():
            return membership.select_nodes(self._signalled), True
        if failure and failure.kind == "device":
            broken = {attempt.owners[rank] for rank in failure.ranks}
            if membership.lead.token not in broken and (rest := membership.select_nodes(broken)):
                self.swapped = dict.fromkeys(sorted(broken), "has a faulty GPU")
                return rest, True
        if blamed and blamed == last and blamed != membership.lead.token:
            selection = membership.select_nodes([blamed])
            if selection and len(selection.active) >= len(membership.active):
                self.swapped = {blamed: "was blamed twice in a row"}
                return selection, True
        made_way = bool(self._making_way_for and failure and failure.kind == "stopped")
        return membership.select_nodes(), made_way or bool(failure and failure.kind == "lost node")

    def leavers(self) -> bool:
        """Tell whether the signals were meant for hosts that the run can do without."""
        nodes, membership = self._signalled, self._membership
        return (
            bool(nodes)
            and membership.lead.token not in nodes
            and bool(membership.select_nodes(nodes))
        )

    def adopt(self, selection: NodeSelection) -> None:
        """Switch to the selected nodes, and report what has changed."""
        members = self._membership.members
        causes = [f"{members[node].host} was lost: {how}" for node, how in self._lost.items()]
        causes += [
            f"{self._dismiss(node, number)} has left, on {signal_name(number)}"
            for node, number in self._signalled.items()
            if node not in self._lost
        ]
        causes += [f"{members[node].host} {why}" for node, why in self.swapped.items()]
        self._faulty_hosts.update(members[node].host for node in self.swapped)
        if self._lost:
            self._tell_outer_launcher([], run_goes_on=True)
        outcomes = self._outcomes(selection)
        self._membership.adopt(selection)
        if causes or outcomes:
            self._note("; ".join([*causes, *outcomes]))
        self._silent_at.clear()
        self._lost, self._signalled, self._making_way_for, self.swapped = {}, {}, (), {}

    def hosts_to_leave_out(self, failure: Failure | None) -> list[str]:
        """Return the hosts that a requeued job should not get, if a node has ended the run."""
        if not failure or failure.kind not in ("lost node", "device"):
            return []
        membership = self._membership
        nodes = [membership.lead.token] if self._is_cut_off else membership.gone
        hosts = {membership.members[node].host for node in nodes} | self._faulty_hosts
        return sorted(hosts.union(failure.hosts if failure.kind == "device" else ()))

    def why_too_few(self) -> str:
        if not self._membership.renumbers or self._is_cut_off:
            return ""
        spares = self._membership.spares
        no_spare = f"{_host_list(spares)} would run other ranks" if spares else "no spare is left"
        return f"{no_spare}, and it needs {counted(self._membership.count.least, 'node')}"

    def _outcomes(self, selection: NodeSelection) -> list[str]:
        outcomes = []
        if replacements := selection.replacements:
            outcomes.append(
                f"{_host_list(replacements)} {'take' if len(replacements) > 1 else 'takes'} over"
            )
        if added := selection.added:
            outcomes.append(f"{_host_list(added)} {'have' if len(added) > 1 else 'has'} joined")
        if added or len(selection.active) != len(self._membership.active):
            ranks = counted(sum(len(member.gpus) for member in selection.active), "rank")
            outcomes.append(f"going on with {ranks} on {counted(len(selection.active), 'node')}")
        return outcomes

    def _dismiss(self, node: str, number: int) -> str:
        host = self._membership.members[node].host
        self._membership.gone.add(node)
        self._tell_outer_launcher([self._membership.members[node]], run_goes_on=True)
        error = f"{signal_name(number)} took {host} out of the run. Start it again to rejoin."
        self._emit(Send(node, protocol.End(RunResult(128 + number, error=error))))
        return host

    def _tell_outer_launcher(self, members: Sequence[Member], run_goes_on: bool) -> None:
        tasks = [member.writer for member in members]
        self._emit(NodesLost([member.host for member in members], tasks, run_goes_on))

    def _spares_left(self) -> str:
        return f"{counted(len(self._membership.spares), 'spare')} left"

    def _is_alone(self) -> bool:
        membership = self._membership
        here = membership.lead.host
        return all(
            m.host == here or m.token in membership.gone for m in membership.members.values()
        )
