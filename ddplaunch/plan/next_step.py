"""Decide what follows an attempt: the run finishes, restarts, changes its nodes, or is requeued."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from ddplaunch.processes import INTERRUPT_SIGNALS
from ddplaunch.runs.result import FailureKind

Step = Literal["finish", "restart", "change nodes", "requeue"]
_CAUSES = {"hang": "hang", "lost node": "lost-node"}  # as --requeue-on names them


class Situation(NamedTuple):
    failure: FailureKind | None  # None if every rank returned
    wants_requeue: bool  # a rank of this attempt asked for it
    signals: frozenset[int]  # from outside; warnings are not among them
    nodes_ready: bool  # there are enough, and all have ended this attempt's ranks
    restarts_left: int
    requeue_on: Collection[str] = ()
    other_nodes_help: bool = False  # it ended because of a node that is now to go, or to come


def next_step(now: Situation) -> Step:
    if now.other_nodes_help and now.nodes_ready and not now.signals:
        return "change nodes"
    interrupted = not now.signals.isdisjoint(INTERRUPT_SIGNALS)
    # Ranks that leave for a requeue may upset the others. A fault of a rank's own is not excused.
    excused = now.failure in ("early exit", "stopped") and not interrupted
    if now.wants_requeue and (now.failure is None or excused):
        return "requeue"
    if now.failure in (None, "refused") or now.signals:
        return "finish"
    if now.nodes_ready and now.restarts_left > 0:
        return "restart"
    return "requeue" if _CAUSES.get(now.failure) in now.requeue_on else "finish"
