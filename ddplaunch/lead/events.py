"""What the lead's state machine takes in besides the agents' messages, and what it gives out."""

from collections.abc import Sequence
from typing import NamedTuple

from ddplaunch.comms.protocol import AttemptNews, Loaded, Lost, Order, Signalled
from ddplaunch.plan.assign import Site
from ddplaunch.plan.members import Member
from ddplaunch.report.result import NodesLost, RunResult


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


class Contact(NamedTuple):
    """The answer to CheckContact; None if there is no scheduler to ask."""

    reached: bool | None


class Admitted(NamedTuple):
    member: Member
    site: Site


FromNode = AttemptNews | Signalled | Lost | Loaded
Event = FromNode | Tick | KillExpected | StacksWanted | OutOfTime | Contact | Admitted


class Send(NamedTuple):
    node: str  # a member's token
    order: Order


class Say(NamedTuple):
    text: str


class Answer(NamedTuple):
    query: int
    lines: Sequence[str]


class GoingOn(NamedTuple):
    """Another attempt follows."""

    so_far: RunResult
    after_fault: bool  # which is worth a report


class AboutToBeKilled(NamedTuple):
    """The result as it stands, since there may be no chance to give another."""

    result: RunResult


class CheckContact(NamedTuple):
    """Nodes have fallen silent together. Does the scheduler still hear the lead?"""


Effect = Send | Say | Answer | GoingOn | AboutToBeKilled | CheckContact | NodesLost
