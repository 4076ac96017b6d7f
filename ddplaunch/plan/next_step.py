"""Decide what follows an attempt: the run finishes, restarts, or is requeued."""

from collections.abc import Collection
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
    requeue_on: Collection[str] = ()


def next_step(now: Situation) -> Step:
    interrupted = not now.signals.isdisjoint(INTERRUPT_SIGNALS)
    # Ranks that leave for a requeue may upset the others. A fault of a rank's own is not excused.
    excused = now.failure in ("early exit", "stopped") and not interrupted
    if now.wants_requeue and (now.failure is None or excused):
        return "requeue"
    if now.failure in (None, "refused") or now.signals:
        return "finish"
    if now.nodes_ready and now.restarts_left > 0:
        return "restart"
    return "requeue" if now.failure == "hang" and "hang" in now.requeue_on else "finish"
