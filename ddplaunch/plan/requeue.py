"""Decide whether a job is requeued, and why. `schedulers/requeue.py` then does it."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from ddplaunch.base.processes import INTERRUPT_SIGNALS
from ddplaunch.report.result import FailureKind
from ddplaunch.schedulers.interface import Ending

Reason = Literal["asked", "owed", "abandoned", "time-limit", "hang", "lost-node"]
_FAULTS: dict[FailureKind | None, Reason] = {
    "hang": "hang",
    "lost node": "lost-node",
    "device": "lost-node",
}


class RequeueFacts(NamedTuple):
    """What a process knows of a run's end. What it cannot know keeps its default."""

    requeue_on: Collection[str] = ()
    failure: FailureKind | None = None  # None if every rank returned
    asked: bool = False  # a rank, or our own clock, asked for a requeue
    signals: Collection[int] = ()  # from outside; warnings are not among them
    ending: Ending | None = None
    abandoned: bool = False  # the job's script was lost with its node, but the job is left running


def decide(facts: RequeueFacts) -> Reason | None:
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
