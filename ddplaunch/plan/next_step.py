"""Decide what follows an attempt: the run finishes, restarts, or is requeued."""

from typing import Literal, NamedTuple

from ddplaunch.processes import INTERRUPT_SIGNALS
from ddplaunch.runs.result import FailureKind

Step = Literal["finish", "restart", "requeue"]


class Situation(NamedTuple):
    failure: FailureKind | None  # None if every rank returned
    wants_requeue: bool  # a rank of this attempt asked for it
    signals: frozenset[int]  # from outside; warnings are not among them
    nodes_ready: bool  # every node is there, and has ended this attempt's ranks
    restarts_left: int


def next_step(now: Situation) -> Step:
    interrupted = not now.signals.isdisjoint(INTERRUPT_SIGNALS)
    # Ranks that leave for a requeue may upset the others. A fault of a rank's own is not excused.
    excused = now.failure in ("early exit", "stopped") and not interrupted
    if now.wants_requeue and (now.failure is None or excused):
        return "requeue"
    if now.failure in (None, "refused") or now.signals or not now.nodes_ready:
        return "finish"
    return "restart" if now.restarts_left > 0 else "finish"
