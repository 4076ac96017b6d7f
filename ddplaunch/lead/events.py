"""What the lead's state machine takes in besides the agents' messages, and what it gives out."""

from collections.abc import Sequence
from typing import NamedTuple

from ddplaunch.protocol import AttemptNews, Lost, Order, Signalled
from ddplaunch.runs.result import AttemptResult, RunResult


class Tick(NamedTuple):
    """Time has passed."""


class KillExpected(NamedTuple):
    """The scheduler is ending the job, and sends KILL this long after its TERM."""

    after_s: float


class StacksWanted(NamedTuple):
    query: int
    full: bool = False


class OutOfTime(NamedTuple):
    """The job's time is nearly over, and it is to be requeued then."""


NodeEvent = AttemptNews | Signalled | Lost
Event = NodeEvent | Tick | KillExpected | StacksWanted | OutOfTime


class Send(NamedTuple):
    node: str  # a member's token
    order: Order


class Say(NamedTuple):
    text: str


class Answer(NamedTuple):
    query: int
    lines: Sequence[str]


class Restarting(NamedTuple):
    after: AttemptResult


class AboutToBeKilled(NamedTuple):
    """The result as it stands, since there may be no chance to give another."""

    result: RunResult


Effect = Send | Say | Answer | Restarting | AboutToBeKilled
