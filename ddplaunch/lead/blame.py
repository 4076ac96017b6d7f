"""This module decides the cause of a failure. It has no I/O, and never compares nodes' clocks."""

import re
import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ddplaunch.base.processes import signal_name
from ddplaunch.base.ranges import compress_hosts, ranks_named
from ddplaunch.comms.protocol import RankExit, RankStack
from ddplaunch.comms.stacks import as_traceback, is_in_standard_library
from ddplaunch.lead.stack_groups import group_live_stacks, group_stacks, held_up_by
from ddplaunch.report.result import Failure, FailureKind, Hint, Trace

OWN_FAULTS = ("error", "refused", "exit", "signal", "device")

_NOTE_LENGTH = 300
_SHOWN = 3
# These patterns match the messages of torch, Gloo, Python and the kernel.
_HINTS: dict[str, Hint] = {
    r"(CUDA|HIP) out of memory|CUDA error: out of memory": "gpu memory",
    r"mismatch between collectives|op\.(preamble\.length|nread)|Received data size": "mismatch",
    r"[Bb]us error|shared memory|/dev/shm|</torch_": "shared memory",
    r"ModuleNotFoundError": "missing module",
}
_SIGNAL_HINTS: dict[int, Hint] = {signal.SIGKILL: "killed", signal.SIGBUS: "shared memory"}
_WORKER_DIED = "DataLoader worker"  # how torch passes on a signal that reached a whole step


class NodeFault(NamedTuple):
    ranks: Sequence[int]
    how: str


class OutsideSignal(NamedTuple):
    number: int
    host: str  # where it was first seen


class Evidence(NamedTuple):
    """Everything that the lead knows about how an attempt ended."""

    hosts: Mapping[int, str]  # by rank
    exits: Sequence[RankExit] = ()  # in order of arrival, which only breaks ties
    losses: Sequence[NodeFault] = ()
    helper_faults: Sequence[NodeFault] = ()
    stacks: Mapping[int, RankStack] = {}  # from the moment of failure
    signals: Sequence[OutsideSignal] = ()
    stalled_s: float = 0  # the time with no progress after which the attempt was stopped

    def who(self, ranks: Sequence[int]) -> str:
        return f"{ranks_named(ranks)} on {compress_hosts(self.hosts[rank] for rank in ranks)}"

    def of_kind(self, *kinds: str) -> list[RankExit]:
        return [each for each in self.exits if each.kind in kinds]

    def finished(self) -> set[int]:
        return {each.rank for each in self.of_kind("returned") if not each.cut_off}


def blame(evidence: Evidence) -> Failure:
    """Return the cause of an attempt that did not succeed. An earlier test takes precedence."""
    expected = {128 + each.number for each in evidence.signals}
    own = [
        each
        for each in evidence.of_kind(*OWN_FAULTS)
        if each.status not in expected and not (expected and _WORKER_DIED in each.summary)
    ]
    if evidence.losses:
        return _node_fault(evidence, "lost node", evidence.losses)
    if evidence.helper_faults:
        return _node_fault(evidence, "helper", evidence.helper_faults)
    if broken := evidence.of_kind("device"):
        return _gpu_fault(evidence, broken)
    if evidence.stalled_s:
        return stall(evidence, evidence.stalled_s, " (--stall-timeout)")
    if own:
        return _own_fault(evidence, own)
    if evidence.signals:
        return _signalled(evidence)
    if evidence.of_kind("communication"):
        return _blame_awaited_ranks(evidence)
    finished = evidence.finished()
    unfinished = [rank for rank in evidence.hosts if rank not in finished] or [*evidence.hosts]
    return _failure(evidence, "stopped", 1, unfinished, "did not finish")


def lost_lead(host: str, ranks: Sequence[int], how: str) -> Failure:
    """Return the failure for a lost lead, which is the one that the lead cannot report itself."""
    where = f"with {ranks_named(ranks)} on {host}" if ranks else f"on {host}"
    summary = f"the lead, {where}, was lost: {how}"
    return Failure("lost node", 1, ranks, [host], summary, hint="bad node")


def finding(
    evidence: Evidence, check: str, ranks: Sequence[int], what: str, line: str, fix: str
) -> Failure:
    """Return the failure for a finding of --verify."""
    notes = [f"the optimizer steps at {line}"] if line else []
    notes.append(f"hint: {fix}. If this is meant, add --verify-skip {check}.")
    failure = _failure(evidence, "check", 1, ranks, what, notes=notes)
    return failure._replace(summary=f"[{check}] {failure.summary}")


def _failure(
    evidence: Evidence,
    kind: FailureKind,
    status: int,
    ranks: Sequence[int],
    what: str,
    detail: str = "",
    notes: Sequence[str] = (),
    hint: Hint | None = None,
) -> Failure:
    hosts = list(dict.fromkeys(evidence.hosts[rank] for rank in ranks))
    trace = Trace(evidence.who(ranks[:1]), detail) if detail else None
    return Failure(kind, status, ranks, hosts, f"{evidence.who(ranks)} {what}", trace, notes, hint)


def _as_notes(phrases: Sequence[str]) -> list[str]:
    if len(phrases) <= _SHOWN:
        return ["; ".join(phrases)] if phrases else []
    lines = list(phrases[:8])
    if len(phrases) > 8:
        lines.append(f"and {len(phrases) - 8} more places")
    return lines


def _consequences(evidence: Evidence, culprits: Sequence[int]) -> list[str]:
    ranks = {each.rank for each in evidence.of_kind("communication")} - set(culprits)
    return [f"{ranks_named(ranks)} then failed to communicate, as a result"] if ranks else []


def _node_fault(evidence: Evidence, kind: FailureKind, faults: Sequence[NodeFault]) -> Failure:
    how = faults[0].how
    ranks = [rank for fault in faults if fault.how == how for rank in fault.ranks]
    notes = _consequences(evidence, ranks)
    if kind == "helper":
        return _failure(evidence, kind, 1, ranks, f"could not go on: {how}", notes=notes)
    what = f"{'were' if len(ranks) > 1 else 'was'} lost: {how}"
    return _failure(evidence, kind, 1, ranks, what, notes=notes, hint="lost node")


def _gpu_fault(evidence: Evidence, broken: Sequence[RankExit]) -> Failure:
    """Name the first broken GPU in the summary. The failure's ranks and hosts hold them all."""
    first, *others = broken
    notes = [f"{evidence.who([each.rank])} also {each.summary}" for each in others[:_SHOWN]]
    notes += _consequences(evidence, _ranks(broken))
    failure = _failure(
        evidence, "device", first.status, _ranks(broken), "", first.detail, notes, "bad gpu"
    )
    return failure._replace(summary=f"{evidence.who([first.rank])} {first.summary}")


def _signalled(evidence: Evidence) -> Failure:
    number, host = evidence.signals[0]
    finished = evidence.finished()
    stacks = {rank: stack.frames for rank, stack in evidence.stacks.items()}
    stacks |= {e.rank: e.frames for e in evidence.exits if e.frames and e.kind != "returned"}
    stacks = {rank: frames for rank, frames in stacks.items() if rank not in finished}
    notes = _as_notes(group_stacks(stacks, evidence.hosts)[0])
    if finished:
        notes.append(f"{ranks_named(finished)} had finished")
    summary = f"the job was stopped by {signal_name(number)} from outside, first seen on {host}"
    hint: Hint | None = "terminated" if number == signal.SIGTERM else None
    return Failure("stopped", 128 + number, [], [host], summary, notes=notes, hint=hint)


def stall(evidence: Evidence, seconds: float, limit: str = "") -> Failure:
    returned = _ranks(evidence.of_kind("returned"))
    running = [rank for rank in evidence.hosts if rank not in returned or rank in evidence.stacks]
    phrases, stragglers = group_live_stacks(evidence.stacks, running, evidence.hosts)
    blamed = stragglers or running or [*evidence.hosts]
    hint: Hint | None = "different collectives" if not stragglers and len(phrases) > 1 else None
    what = "held up the others" if len(blamed) < len(running) else "made no progress"
    if not stragglers and (gone := [rank for rank in returned if rank not in running]):
        blamed, what, hint = gone, "finished early, and the others waited", "early return"
    frames = evidence.stacks[blamed[0]].frames if blamed[0] in evidence.stacks else ()
    what += f" for {seconds:g} s{limit}"
    return _failure(
        evidence, "hang", 1, blamed, what, as_traceback(frames), _as_notes(phrases), hint
    )


def _alike(exits: Sequence[RankExit]) -> list[list[RankExit]]:
    """Group the exits that show the same error, which often differs only in its numbers."""
    groups: dict[object, list[RankExit]] = {}
    for each in exits:
        last_frame = tuple(each.frames[-1]) if each.frames else None
        key = each.status, re.sub(r"\d+", "", each.summary), last_frame
        groups.setdefault(key, []).append(each)
    return list(groups.values())


def _ranks(exits: Sequence[RankExit]) -> list[int]:
    return [each.rank for each in exits]


def _summary_of(alike: Sequence[RankExit]) -> str:
    return re.sub("^was ", "were ", alike[0].summary) if len(alike) > 1 else alike[0].summary


def _hint_for(cause: RankExit) -> Hint | None:
    if cause.out_of_memory:
        return "node memory"
    if cause.in_our_code:
        return "our code"
    words = f"{cause.summary}\n{cause.detail[-1000:]}" if cause.kind != "refused" else ""
    by_signal = _SIGNAL_HINTS.get(cause.status - 128) if cause.kind == "signal" else None
    return next((hint for text, hint in _HINTS.items() if re.search(text, words)), by_signal)


def _own_fault(evidence: Evidence, own: Sequence[RankExit]) -> Failure:
    same, *others = _alike(own)
    cause, shown = same[0], others[:_SHOWN]
    notes = [f"{evidence.who(_ranks(group))} also {_summary_of(group)}" for group in shown]
    if len(others) > _SHOWN:
        notes.append(f"and {len(others) - _SHOWN} other errors")
    notes += _consequences(evidence, _ranks(own))
    assert cause.kind not in ("returned", "communication", "stopped")
    what, hint = _summary_of(same), _hint_for(cause)
    failure = _failure(
        evidence, cause.kind, cause.status, _ranks(same), what, cause.detail, notes, hint
    )
    traces = [Trace(evidence.who([g[0].rank]), g[0].detail) for g in shown if g[0].detail]
    return failure._replace(other_traces=traces)


def _victims(evidence: Evidence) -> list[RankExit]:
    """Return the exits of the ranks that were waiting for another when the attempt failed.

    A rank that was elsewhere then, and only later found its peers gone, is not among them.
    """
    handling = (stack.handling for stack in evidence.stacks.values() if stack.handling)
    victims = {each.rank: each for each in handling if each.kind == "communication"}
    for each in evidence.of_kind("communication"):
        frames = evidence.stacks[each.rank].frames if each.rank in evidence.stacks else ()
        # A stack with no line of the script is from a rank that was already reporting its error.
        was_elsewhere = any(not is_in_standard_library(frame[0]) for frame in frames)
        if each.timed_out or each.rank in victims or not was_elsewhere:
            victims[each.rank] = each
    return list(victims.values()) or evidence.of_kind("communication")


def _pending(evidence: Evidence, victims: Sequence[RankExit]) -> list[RankExit]:
    """Return the errors that ranks were still handling, and might have survived."""
    handled = [stack.handling for stack in evidence.stacks.values()]
    handled += [victim.pending for victim in victims]
    return list({e.rank: e for e in handled if e and e.kind in OWN_FAULTS}.values())


def _blame_awaited_ranks(evidence: Evidence) -> Failure:
    """Blame the ranks that the others were waiting for, as no rank has failed by itself."""
    victims, returned = _victims(evidence), _ranks(evidence.of_kind("returned"))
    stacks = {rank: stack.frames for rank, stack in evidence.stacks.items()}
    stacks |= {each.rank: each.frames for each in victims if each.frames}
    stacks = {rank: stacks.get(rank, ()) for rank in evidence.hosts if rank not in returned}
    # Under NCCL, a rank whose own timeout has yet to come may wait at any line.
    on_gpus = {rank: s for rank, s in evidence.stacks.items() if s.uses_gpu and rank in stacks}
    awaited = held_up_by(on_gpus, _ranks(victims))
    waiting = {*_ranks(victims), *(on_gpus.keys() - awaited if awaited else ())}
    phrases, stragglers = group_stacks(stacks, evidence.hosts, waiting, awaited)
    first = next((each for each in victims if each.timed_out), victims[0])
    pending = _alike(_pending(evidence, victims))
    unfinished = [
        f"{evidence.who(_ranks(group))} {group[0].summary[:_NOTE_LENGTH]}, and was handling that"
        for group in pending[:_SHOWN]
    ]
    notes = [*_as_notes(phrases), *unfinished]
    with_first = [f"{evidence.who([first.rank])} {first.summary}"[:_NOTE_LENGTH], *notes]
    if first.timed_out and stragglers:
        what = "held up the others until a collective timed out"
        detail = as_traceback(stacks[stragglers[0]])
        return _failure(evidence, "hang", first.status, stragglers, what, detail, with_first)
    if returned:
        what = "finished early, while other ranks still needed it"
        ranks = returned[:1]
        return _failure(
            evidence, "early exit", first.status, ranks, what, notes=with_first, hint="early return"
        )
    if pending and len(pending[0]) < len(stacks):  # It took another path than its peers.
        cause = pending[0][0]
        what = f"{cause.summary}, and then waited in vain for the others"
        notes = [*_as_notes(phrases), *unfinished[1:]]
        ranks = _ranks(pending[0])
        return _failure(
            evidence, "error", first.status, ranks, what, cause.detail, notes, _hint_for(cause)
        )
    what = "timed out in a collective" if first.timed_out else first.summary
    apart = first.timed_out and len(phrases) > 1
    hint: Hint | None = "different collectives" if apart else _hint_for(first)
    return _failure(
        evidence, "communication", first.status, [first.rank], what, first.detail, notes, hint
    )
