"""This module decides whether a run finishes, restarts, changes its nodes or is requeued."""

from typing import Literal, NamedTuple

from ddplaunch.plan.requeue import RequeueFacts, decide

Step = Literal["finish", "restart", "change nodes", "requeue"]


class Situation(NamedTuple):
    """The facts that decide what follows an attempt."""

    facts: RequeueFacts
    nodes_ready: bool  # there are enough nodes, and all have ended this attempt's ranks
    restarts_left: int
    other_nodes_help: bool = False  # the attempt ended for a node that is to leave or join


def next_step(now: Situation) -> Step:
    facts, reason = now.facts, decide(now.facts)
    may_go_on = now.nodes_ready and not facts.signals
    if may_go_on and now.other_nodes_help:
        return "change nodes"
    if reason == "asked":
        return "requeue"
    if may_go_on and facts.failure not in (None, "refused") and now.restarts_left > 0:
        return "restart"
    return "requeue" if reason else "finish"
