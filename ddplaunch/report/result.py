"""The record of a run. The text, report.json, the requeue, spawn() and the doctor all read it."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from ddplaunch.base.errors import LaunchError
from ddplaunch.base.wire import record

FailureKind = Literal[
    "error",
    "exit",
    "signal",
    "refused",
    "early exit",
    "hang",
    "communication",
    "lost node",
    "helper",
    "stopped",
]
Hint = Literal[
    "gpu memory",
    "node memory",
    "shared memory",
    "mismatch",
    "different collectives",
    "early return",
    "killed",
    "missing module",
    "lost node",
    "bad node",
    "terminated",
]


@record
class Trace(NamedTuple):
    who: str  # as in "rank 3 on gpu09"
    text: str


@record
class Failure(NamedTuple):
    kind: FailureKind
    status: int
    ranks: Sequence[int]
    hosts: Sequence[str]
    summary: str
    trace: Trace | None = None
    notes: Sequence[str] = ()
    hint: Hint | None = None
    other_traces: Sequence[Trace] = ()


@record
class CutOff(NamedTuple):
    """Something that we killed before it had ended by itself."""

    host: str
    ranks: Sequence[int]  # none for a process that a rank left behind
    why: str
    command: str = ""


@record
class AttemptResult(NamedTuple):
    started_at: float  # by the lead's clock, in seconds since 1970
    ended_at: float
    hosts: Sequence[str]  # by rank
    failure: Failure | None  # None exactly if every rank returned
    cut_off: Sequence[CutOff] = ()
    training_s: float = 0  # from its first progress to its last


@record
class NodeEvent(NamedTuple):
    at: float  # as AttemptResult's times
    text: str


@record
class NodesLost(NamedTuple):
    """From the lead to its shell, which must not wait for these or believe what they say."""

    hosts: Sequence[str]
    tasks: Sequence[int]
    run_goes_on: bool  # so the job must outlive all that have been named


@record
class RunResult(NamedTuple):
    status: int = 0
    requeue: bool = False
    run_id: str = ""
    attempts: Sequence[AttemptResult] = ()
    error: str = ""  # of ours, outside any attempt; it ends with its fix
    warnings: Sequence[str] = ()  # these were printed when they arose
    terminated: bool = False  # a TERM from outside came in its last attempt
    progressed: bool = False  # some attempt brought the training further
    leave_out: Sequence[str] = ()  # hosts that a requeued job should not get again
    restarts: int = 0  # those that count towards --max-restarts, as a change of nodes does not
    events: Sequence[NodeEvent] = ()
    training_share: float | None = None  # of the run's time; set if its nodes have changed

    @classmethod
    def of_error(cls, error: LaunchError) -> "RunResult":
        return cls(error.status, error=str(error))

    @classmethod
    def of_failure(cls, failure: Failure) -> "RunResult":
        """From a process that has not heard the lead's result."""
        return cls(failure.status, attempts=[AttemptResult(0, 0, (), failure)])

    @property
    def failure(self) -> Failure | None:
        return self.attempts[-1].failure if self.attempts else None

    def brief(self) -> "RunResult":
        """All that the text needs, in a size that does not grow with ranks or restarts."""
        last = [each._replace(hosts=()) for each in self.attempts[-1:]]
        return self._replace(attempts=last, events=())


class Observer:
    """This one keeps no record."""

    def began(self, warn: Callable[[str], None]) -> None:
        """Note that the agents or the preloader are on their way."""

    def restarted(self, restarts: int) -> None:
        """Note a restart. Only the lead calls this."""

    def finish_warning(self) -> None:
        """Wait briefly for any warning that is due, since the report must be the last word."""

    def ended(self, result: RunResult) -> None:
        """Note the result, in the process that prints the report; again if the result changes."""
