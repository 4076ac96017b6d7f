"""Decide the cause of a failure and word it. Pure: clocks are never compared across nodes."""

import re
import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ddplaunch.agent.rank_exit import RankExit, signal_name
from ddplaunch.lead.stack_groups import Frames, as_traceback, group_stacks
from ddplaunch.ranges import compress_hosts, ranks_named

MAX_LINES = 25
_MAX_LINE_LENGTH = 400
OWN_FAULTS = ("error", "refused", "exit", "signal")

_TIMED_OUT = re.compile(r"[Tt]imed out|[Tt]imeout")
_HINTS = {
    r"(CUDA|HIP) out of memory|CUDA error: out of memory": (
        "the GPU's memory ran out. Lower the batch size, or shard or checkpoint the model."
    ),
    r"mismatch between collectives|op\.(preamble\.length|nread)|Received data size": (
        "ranks called different collectives, or sent different sizes. --debug shows both sides."
    ),
    r"SIGBUS|[Bb]us error|shared memory|/dev/shm|</torch_": (
        "/dev/shm may be full. Use fewer DataLoader workers, or enlarge it (Docker: --shm-size)."
    ),
    r"out-of-memory killer": "the node's memory ran out. Ask for more with --mem, or load less.",
    r"killed by SIGKILL": "something outside killed it; Slurm does so when a job exceeds --mem.",
    r"ModuleNotFoundError": "check that this node sees the same environment and files as the rest.",
}


class NodeLoss(NamedTuple):
    host: str
    ranks: Sequence[int]
    how: str


class Evidence(NamedTuple):
    hosts: Mapping[int, str]  # by rank
    endings: Sequence[RankExit] = ()  # in order of arrival, which only breaks ties
    losses: Sequence[NodeLoss] = ()
    stacks: Mapping[int, Frames] = {}
    signalled: tuple[int, str] | None = None  # a signal from outside, and the host that got it


class Failure(NamedTuple):
    status: int
    kind: str
    ranks: Sequence[int]
    hosts: Sequence[str]
    headline: str
    text: str
    overflow: str = ""  # whole tracebacks that did not fit; they go before the report
    detail: str = ""


def explain(evidence: Evidence) -> Failure | None:
    """None if nothing failed. The order of these tests is the order of blame."""
    own = [e for e in evidence.endings if e.kind in OWN_FAULTS]
    victims = [e for e in evidence.endings if e.kind == "communication"]
    returned = [e.rank for e in evidence.endings if e.kind == "returned"]
    if evidence.losses:
        return _lost(evidence, victims)
    if evidence.signalled:
        expected = (128 + evidence.signalled[0], 128 + signal.SIGKILL)
        own = [e for e in own if e.status not in expected and "DataLoader worker" not in e.summary]
    if own:
        return _own_fault(evidence, own, victims)
    if evidence.signalled and len(returned) < len(evidence.hosts):
        return _signalled(evidence, *evidence.signalled)
    if not victims:
        return None
    stacks = {**evidence.stacks, **{e.rank: e.frames for e in victims if e.frames}}
    stacks = {rank: stacks.get(rank, ()) for rank in evidence.hosts if rank not in returned}
    phrases, stragglers = group_stacks(stacks, evidence.hosts, [e.rank for e in victims])
    first = next((e for e in victims if _TIMED_OUT.search(e.detail.splitlines()[-1])), None)
    if returned and not (first and stragglers):
        what = "finished early, while other ranks still needed it"
        advice = "hint: every rank must make the same collective calls; check for an early return."
        notes = [*_folded(phrases), advice]
        return _word(evidence, victims[0].status, "early exit", returned[:1], what, "", notes)
    if first and stragglers:
        what = "held up the others until a collective timed out"
        detail = as_traceback(stacks[stragglers[0]])
        return _word(evidence, first.status, "hang", stragglers, what, detail, _folded(phrases))
    cause = first or victims[0]
    notes = _folded(phrases)
    if first and len(phrases) > 1:
        notes.append("hint: ranks wait in different collectives. --debug checks each call.")
    what = "timed out in a collective" if first else cause.summary
    return _word(evidence, cause.status, "communication", [cause.rank], what, cause.detail, notes)


def _folded(phrases: Sequence[str]) -> list[str]:
    if len(phrases) <= 3:
        return ["; ".join(phrases)] if phrases else []
    return [*phrases[:8], *([f"and {len(phrases) - 8} more places"] if phrases[8:] else [])]


def _followed(victims: Sequence[RankExit]) -> list[str]:
    ranks = [e.rank for e in victims]
    return [f"{ranks_named(ranks)} then failed to communicate, as a result"] if ranks else []


def _lost(evidence: Evidence, victims: Sequence[RankExit]) -> Failure:
    how = evidence.losses[0].how
    ranks = [rank for loss in evidence.losses if loss.how == how for rank in loss.ranks]
    notes = _followed([victim for victim in victims if victim.rank not in ranks])
    notes.append("hint: check that node's system log. If it recurs, leave it out with --exclude.")
    what = f"{'were' if len(ranks) > 1 else 'was'} lost: {how}"
    return _word(evidence, 1, "lost node", ranks, what, "", notes)


def _signalled(evidence: Evidence, number: int, host: str) -> Failure:
    headline = f"the job was stopped by {signal_name(number)} from outside, first seen on {host}"
    stacks = {e.rank: e.frames for e in evidence.endings if e.frames} | dict(evidence.stacks)
    notes = _folded(group_stacks(stacks, evidence.hosts)[0])
    if number == signal.SIGTERM:
        notes.append(
            "hint: a cancel, the time limit or pre-emption. ctx.should_stop() lets you save."
        )
    text = "\n".join(f"ddplaunch: {line}" for line in (headline, *notes))
    return Failure(128 + number, "stopped", [], [host], headline, text)


def _own_fault(evidence: Evidence, own: Sequence[RankExit], victims: Sequence[RankExit]) -> Failure:
    alike: dict[object, list[RankExit]] = {}
    for ending in own:  # one error often differs between ranks in its numbers alone
        last_frame = tuple(ending.frames[-1]) if ending.frames else None
        key = ending.status, re.sub(r"\d+", "", ending.summary), last_frame
        alike.setdefault(key, []).append(ending)
    (cause, *same), *others = alike.values()
    notes = [f"{_who(evidence, [e.rank for e in g])} also {g[0].summary}" for g in others[:3]]
    notes += [f"and {len(others) - 3} other errors"] if others[3:] else []
    notes += _followed(victims)
    words = f"{cause.summary}\n{cause.detail[-1000:]}"
    hints = [hint for pattern, hint in _HINTS.items() if re.search(pattern, words)]
    notes += [f"hint: {hint}" for hint in hints[:1] if cause.kind != "refused"]
    ranks = [cause.rank, *(e.rank for e in same)]
    report = _word(evidence, cause.status, cause.kind, ranks, cause.summary, cause.detail, notes)
    rest = [_in_full(evidence, g[0].rank, g[0].detail) for g in others[:3] if g[0].detail]
    return report._replace(overflow="\n".join(filter(None, [report.overflow, *rest])))


def _who(evidence: Evidence, ranks: Sequence[int]) -> str:
    return f"{ranks_named(ranks)} on {compress_hosts(evidence.hosts[rank] for rank in ranks)}"


def _in_full(evidence: Evidence, rank: int, detail: str) -> str:
    return f"ddplaunch: in full, from {_who(evidence, [rank])}:\n{detail}"


def _word(
    evidence: Evidence,
    status: int,
    kind: str,
    ranks: Sequence[int],
    what: str,
    detail: str,
    notes: Sequence[str],
) -> Failure:
    """The verdict comes last, since the end of the log is what people read."""
    headline = f"{_who(evidence, ranks)} {what}"
    lines = [f"ddplaunch: on {_who(evidence, ranks[:1])}:", *detail.splitlines()] if detail else []
    closing = [f"ddplaunch: {note}" for note in notes] + [f"ddplaunch: failed: {headline}"]
    room = MAX_LINES - len(closing)
    shown = lines
    if len(lines) > room:
        shown = [
            *lines[:6],
            f"  ... {len(lines) - room + 1} lines, in full above",
            *lines[7 - room :],
        ]
    shown = [line[:_MAX_LINE_LENGTH] for line in shown]
    overflow = _in_full(evidence, ranks[0], detail) if shown != lines else ""
    hosts = list(dict.fromkeys(evidence.hosts[rank] for rank in ranks))
    return Failure(
        status, kind, ranks, hosts, headline, "\n".join(shown + closing), overflow, detail
    )
