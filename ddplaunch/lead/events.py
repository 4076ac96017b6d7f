"""This module defines the events and effects of the lead's state machine.

The agents' messages are events too, and `comms.protocol` defines those.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ddplaunch.comms.protocol import (
    Admitted,
    AttemptNews,
    Loaded,
    Lost,
    Order,
    OutOfTime,
    Signalled,
)
from ddplaunch.report.result import NodesLost, RunResult


class Tick(NamedTuple):
    """An event that says only that time has passed."""


class KillExpected(NamedTuple):
    """The scheduler is ending the job, and sends KILL this long after its TERM."""

    after_s: float


class StacksWanted(NamedTuple):
    """A request from a user to see the ranks' stacks."""

    query: int
    full: bool = False


class Contact(NamedTuple):
    """The answer to CheckContact, in which `reached` is None if there is no scheduler to ask."""

    reached: bool | None


FromNode = AttemptNews | Signalled | Lost | Loaded
Event = FromNode | Tick | KillExpected | StacksWanted | OutOfTime | Contact | Admitted


class Send(NamedTuple):
    node: str  # a member's token
    order: Order


class Say(NamedTuple):
    text: str


class Answer(NamedTuple):
    """The lines that answer a StacksWanted."""

    query: int
    lines: Sequence[str]


class GoingOn(NamedTuple):
    """An attempt has ended, and another follows."""

    so_far: RunResult
    after_fault: bool  # True if the attempt's failure should be reported


class AboutToBeKilled(NamedTuple):
    """The job is about to be killed, so its result so far must be reported now."""

    result: RunResult


class CheckContact(NamedTuple):
    """A request to check that the scheduler still hears the lead, after nodes fell silent."""


Effect = Send | Say | Answer | GoingOn | AboutToBeKilled | CheckContact | NodesLost
