"""The messages between our processes, but for those in preloading.py. wire.py encodes them.

Raise VERSION with any change here, or in a record that a message holds. Greeting, Hello, Welcome,
Refusal and DescribeStacks never change, since two versions need them to find that they differ.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ddplaunch.base.wire import record
from ddplaunch.plan.assign import Assignment, Site
from ddplaunch.plan.network import DialFailure
from ddplaunch.report.result import CutOff, RunResult

VERSION = 5

Frames = Sequence[Sequence[Any]]  # file, line and function, the outermost first
ExitKind = Literal["returned", "error", "refused", "exit", "signal", "communication", "stopped"]


# The rendezvous


@record
class Greeting(NamedTuple):
    launch: str
    token: str
    addresses: Sequence[str] | None = None  # only the lead gives them
    nonce: str = ""


@record
class Hello(NamedTuple):
    protocol: int
    version: str
    host: str
    member: str  # an encoded Member, to be read only if the versions agree
    proof: str
    nonce: str


@record
class Welcome(NamedTuple):
    proof: str  # empty if the member's was wrong


@record
class KeepaliveOf(NamedTuple):
    """In place of Hello, on an agent's second connection."""

    token: str
    proof: str


@record
class Refusal(NamedTuple):
    text: str
    status: int


@record
class ProbeTarget(NamedTuple):
    network: int
    host: str
    address: str
    port: int
    token: str


@record
class Probe(NamedTuple):
    targets: Sequence[ProbeTarget]
    patience_s: float


@record
class ProbeFailure(NamedTuple):
    network: int
    reason: DialFailure
    text: str


@record
class Probed(NamedTuple):
    failures: Sequence[ProbeFailure]


@record
class GiveUp(NamedTuple):
    after_s: float


@record
class Met(NamedTuple):
    """The members can run together. The lead's options say what a loss means, for all of them."""

    lead_host: str
    silence_s: float  # after which either side is lost
    fences: bool  # its ranks may be started elsewhere, so a node that is cut off must kill them
    readmits: bool


# From a rank to its agent


@record
class RankExit(NamedTuple):
    """How a rank ended. `kind` is one of:

    returned       the script ran to its end
    error          an exception of its own
    refused        an error of ours, which a restart would only repeat
    exit           a status other than 0
    signal         killed, or interrupted
    communication  whatever follows from an error that another rank caused
    stopped        we ended it
    """

    rank: int
    kind: ExitKind
    status: int = 0
    summary: str = ""  # completes "rank 3 on gpu09 ..."
    detail: str = ""
    frames: Frames = ()
    timed_out: bool = False  # the communication error was a timeout
    pending: "RankExit | None" = None  # its own exception, which it was handling at that time
    out_of_memory: bool = False
    cut_off: bool = False  # it had returned, but we killed it before it was done


@record
class RankStack(NamedTuple):
    rank: int
    frames: Frames
    handling: RankExit | None = None  # the exception that it is handling now
    waits: bool = False  # it stands in a call that waits for other ranks
    calls: Mapping[str, int] = {}  # by group, the collectives that it has issued
    uses_gpu: bool = False  # its collectives then return at once, and it may wait at any line
    in_handler: bool = False  # it is inside a signal handler


@record
class ProgressSample(NamedTuple):
    """Since its last one. Of `samples` looks during ordinary steps, it was waiting in `waits`."""

    moved: bool
    saving: bool
    samples: int
    waits: int


@record
class Watching(NamedTuple):
    """This thread answers for the rank's stack from now on."""

    thread: int


@record
class RankWarning(NamedTuple):
    """The agent prints this, since the script may have sent the rank's own streams to a file."""

    text: str


@record
class Listening(NamedTuple):
    """The sender has called init(), and wants the warning signals."""


@record
class AskRequeue(NamedTuple):
    """The sender has saved, and is leaving for a requeue."""


@record
class Leaving(NamedTuple):
    """The script's exit handlers have run. This comes before our own teardown, and after it."""

    in_teardown: bool


# From an agent to a rank


@record
class WantStack(NamedTuple):
    rank: int


# From the lead to an agent


@record
class Start(NamedTuple):
    attempt: int
    assignment: Assignment


@record
class Wait(NamedTuple):
    """The node has no ranks in this attempt."""

    attempt: int
    assignment: Assignment


@record
class SendStacks(NamedTuple):
    attempt: int
    request: int
    has_failed: bool = False  # only then is a stack taken without the interpreter lock


@record
class PassSignal(NamedTuple):
    attempt: int
    number: int


@record
class Stop(NamedTuple):
    attempt: int
    term: bool  # False if the ranks have had a TERM already
    patience_s: float  # for ranks that are at work


@record
class DropStore(NamedTuple):
    """The last attempt's keys must not reach this one."""

    attempt: int


@record
class End(NamedTuple):
    result: RunResult


Order = Start | Wait | SendStacks | PassSignal | Stop | DropStore | End


# From an agent to the lead


@record
class RankEnded(NamedTuple):
    attempt: int
    exit: RankExit


@record
class WantsRequeue(NamedTuple):
    attempt: int


@record
class Stacks(NamedTuple):
    attempt: int
    request: int
    stacks: Sequence[RankStack]


@record
class Progress(NamedTuple):
    attempt: int
    trained: bool  # else a rank has only written a file
    shares: Sequence[Sequence[int]] = ()  # rank, samples and waits, as in ProgressSample


@record
class StartedOver(NamedTuple):
    """A rank has not resumed from its checkpoint, so its steps bring the run no further."""

    attempt: int


@record
class HelperFailed(NamedTuple):
    """The node is there, but its preloader, its store or its agent cannot run this attempt."""

    attempt: int
    how: str


@record
class Done(NamedTuple):
    """Nothing of the attempt runs on this node any more, the store aside."""

    attempt: int
    cut_off: Sequence[CutOff] = ()


@record
class StoreDropped(NamedTuple):
    attempt: int


@record
class Signalled(NamedTuple):
    """The agent got a signal. A shell sends this to its local agent, too."""

    number: int
    again: bool = False


@record
class Loaded(NamedTuple):
    """From a node that waits: its imports are done."""


AttemptNews = (
    RankEnded | WantsRequeue | Stacks | HelperFailed | Done | StoreDropped | Progress | StartedOver
)


class Lost(NamedTuple):
    """Never sent: the lead puts it in the place of a link's next message."""

    silent: bool  # the host stopped answering, as opposed to the process ending
    fence_s: float = 0  # after this long, it is sure to run no rank


class Joined(NamedTuple):
    """Never sent: it stands before the messages of a member that came late."""

    site: Site


# Through an agent's control socket


@record
class DescribeStacks(NamedTuple):
    protocol: int


@record
class DescribeFullStacks(NamedTuple):
    protocol: int


@record
class StackLines(NamedTuple):
    lines: Sequence[str]


@record
class FromRank(NamedTuple):
    """This comes from a rank, or from a process below one, as under --no-python."""

    attempt: int
    news: Listening | AskRequeue


@record
class Heard(NamedTuple):
    warned: bool
