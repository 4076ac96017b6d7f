"""Define a run's result, which the reports, the requeue, spawn() and the doctor all read."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from ddplaunch.base.errors import LaunchError
from ddplaunch.base.wire import record
from ddplaunch.report.usage import UsageRecord

FailureKind = Literal[
    "error",
    "exit",
    "signal",
    "refused",
    "device",
    "early exit",
    "hang",
    "communication",
    "lost node",
    "helper",
    "stopped",
    "check",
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
    "bad gpu",
    "our code",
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
    """A process or a set of ranks that we killed before it had ended by itself."""

    host: str
    ranks: Sequence[int]  # empty for a process that a rank left behind
    why: str
    command: str = ""


@record
class AttemptResult(NamedTuple):
    """The outcome of one start of all ranks."""

    started_at: float  # by the lead's clock, in seconds since 1970
    ended_at: float
    hosts: Sequence[str]  # by rank
    failure: Failure | None  # None exactly if every rank returned
    cut_off: Sequence[CutOff] = ()
    training_s: float = 0  # from its first progress to its last


@record
class NodeEvent(NamedTuple):
    at: float  # by the lead's clock, in seconds since 1970
    text: str


@record
class NodesLost(NamedTuple):
    """The lead's notice that the outer launcher must neither wait for nor believe these nodes."""

    hosts: Sequence[str]
    tasks: Sequence[int]
    run_goes_on: bool  # If so, the job must outlive all the nodes that have been named.


@record
class RunResult(NamedTuple):
    """The outcome of a whole run, over all its attempts."""

    status: int = 0
    requeue: bool = False
    run_id: str = ""
    attempts: Sequence[AttemptResult] = ()
    error: str = ""  # an error of ours outside any attempt, ending with its fix
    warnings: Sequence[str] = ()  # These were printed when they arose.
    terminated: bool = False  # whether a TERM from outside came in the last attempt
    warned: bool = False  # whether a warning signal came
    progressed: bool = False  # whether some attempt brought the training further
    leave_out: Sequence[str] = ()  # hosts that a requeued job should not get again
    restarts: int = 0  # those that count towards --max-restarts, as a change of nodes does not
    events: Sequence[NodeEvent] = ()
    training_share: float | None = None  # of the run's time; set if its nodes have changed
    summaries: Sequence[str] = ()  # lines on what was used and what was checked

    @classmethod
    def of_error(cls, error: LaunchError) -> "RunResult":
        return cls(error.status, error=str(error))

    @classmethod
    def of_failure(cls, failure: Failure) -> "RunResult":
        """Build a result in a process that has not received the lead's."""
        return cls(failure.status, attempts=[AttemptResult(0, 0, (), failure)])

    @property
    def failure(self) -> Failure | None:
        return self.attempts[-1].failure if self.attempts else None

    def brief(self) -> "RunResult":
        """Keep only what the text needs, so the size does not grow with ranks or restarts."""
        last = [each._replace(hosts=()) for each in self.attempts[-1:]]
        return self._replace(attempts=last, events=())


class Observer:
    """A listener for the stages of a run. This base class keeps no record."""

    def began(self, warn: Callable[[str], None]) -> None:
        """Note that the agents or the preloader are being started."""

    def of_task(self, number: int, starts: int, key: str, log: str) -> "Observer":
        """Return an observer for one start of a packed sweep's task. `key` names the sweep."""
        return Observer()

    def close(self, result: RunResult) -> None:
        """Finish any writing, since the process is about to exit."""

    def restarted(self, restarts: int) -> None:
        """Note a restart. Only the lead calls this."""

    def used(self, usage: UsageRecord) -> None:
        """Note what the launch has used so far. Only the lead calls this."""

    def finish_warning(self) -> None:
        """Wait briefly for any warning that is due, since the report must be printed last."""

    def ended(self, result: RunResult) -> None:
        """Note the result, in the process that prints the report; again if the result changes."""
