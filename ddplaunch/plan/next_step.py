"""Decide what follows an attempt: the run finishes, restarts, changes its nodes, or is requeued."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from ddplaunch.base.processes import INTERRUPT_SIGNALS
from ddplaunch.report.result import FailureKind
from ddplaunch.schedulers.interface import Ending

Step = Literal["finish", "restart", "change nodes", "requeue"]
Reason = Literal["asked", "owed", "abandoned", "time-limit", "hang", "lost-node"]
_FAULTS: dict[FailureKind | None, Reason] = {"hang": "hang", "lost node": "lost-node"}


class RequeueFacts(NamedTuple):
    """What a process knows of a run's end. What it cannot know keeps its default."""

    requeue_on: Collection[str] = ()
    failure: FailureKind | None = None  # None if every rank returned
    asked: bool = False  # by a rank, or by our own clock
    signals: Collection[int] = ()  # from outside; warnings are not among them
    ending: Ending | None = None
    abandoned: bool = False  # the job's script was lost with its node, but the job is left running


def decide_requeue(facts: RequeueFacts) -> Reason | None:
    """Return why the job is to be requeued, or None if it is not."""
    interrupted = any(number in INTERRUPT_SIGNALS for number in facts.signals)
    # Ranks that leave for a requeue may upset the others. A fault of a rank's own is not excused.
    excused = facts.failure in ("early exit", "stopped") and not interrupted
    if facts.asked and (facts.failure is None or excused):
        return "asked"
    if facts.ending == "owed":
        return "owed"
    if facts.ending == "out of time" and "time-limit" in facts.requeue_on:
        return "time-limit"
    if facts.signals:
        return None
    if facts.abandoned:
        return "abandoned"
    fault = _FAULTS.get(facts.failure)
    return fault if fault in facts.requeue_on else None


class Situation(NamedTuple):
    facts: RequeueFacts
    nodes_ready: bool  # there are enough, and all have ended this attempt's ranks
    restarts_left: int
    other_nodes_help: bool = False  # it ended because of a node that is now to go, or to come


def next_step(now: Situation) -> Step:
    facts, reason = now.facts, decide_requeue(now.facts)
    may_go_on = now.nodes_ready and not facts.signals
    if may_go_on and now.other_nodes_help:
        return "change nodes"
    if reason == "asked":
        return "requeue"
    if may_go_on and facts.failure not in (None, "refused") and now.restarts_left > 0:
        return "restart"
    return "requeue" if reason else "finish"
