"""Define the messages between our processes, apart from preloading.py's.

base/wire.py encodes them. Raise VERSION with any change here, or in a record that a message holds.
Greeting, Hello, Welcome, Refusal and DescribeStacks never change, since two versions need them to
find that they differ.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ddplaunch.base.wire import record
from ddplaunch.plan.assign import Assignment, Site
from ddplaunch.plan.members import Member
from ddplaunch.plan.network import DialFailure
from ddplaunch.report.result import CutOff, RunResult
from ddplaunch.schedulers.packed import TaskIdentity

VERSION = 9
PAST_LAST_STEP = 1 << 62  # An Observation gives this step once the script has ended.

Frames = Sequence[Sequence[Any]]  # file, line and function, the outermost first
ExitKind = Literal[
    "returned", "error", "refused", "exit", "signal", "device", "communication", "stopped"
]


# These are sent during the rendezvous.


@record
class Greeting(NamedTuple):
    """The first message from a listening port, which names its launch and its member."""

    launch: str
    token: str
    addresses: Sequence[str] | None = None  # only the lead gives them
    nonce: str = ""


@record
class Hello(NamedTuple):
    """A member's introduction to the lead, with proof that it knows the secret."""

    protocol: int
    version: str
    host: str
    member: str  # an encoded Member, to be read only if the versions agree
    proof: str
    nonce: str


@record
class Welcome(NamedTuple):
    """The lead's answer to Hello, with its own proof of the secret."""

    proof: str  # empty if the member's was wrong


@record
class KeepaliveOf(NamedTuple):
    """An agent sends this in place of Hello, to open its keepalive connection."""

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
    """A member's join timeout has run out."""

    after_s: float


@record
class Met(NamedTuple):
    """The members can run together. The lead's options say what a loss means, for all of them."""

    lead_host: str
    silence_s: float  # the silence after which either side is lost
    fences: bool  # its ranks may be started elsewhere, so a node that is cut off must kill them
    readmits: bool


# These go from a rank to its agent.


@record
class RankExit(NamedTuple):
    """A record of how a rank ended. `kind` is one of:

    returned       the script ran to its end
    error          an exception of its own
    refused        an error of ours, which a restart would only repeat
    exit           a status other than 0
    signal         killed, or interrupted
    device         its GPU is broken or missing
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
    in_our_code: bool = False  # the exception arose in ddplaunch


@record
class RankStack(NamedTuple):
    rank: int
    frames: Frames
    handling: RankExit | None = None  # the error that it is handling, or that cut it off
    waits: bool = False  # it stands in a call that waits for other ranks
    calls: Mapping[str, int] = {}  # by group, the collectives that it has issued
    uses_gpu: bool = False  # its collectives then return at once, and it may wait at any line
    in_handler: bool = False  # it is inside a signal handler
    gpu_is_idle: bool = False  # so it is not waiting for NCCL; known only if asked about
    nccl_has_failed: bool = False  # known only if asked about


@record
class GpuUse(NamedTuple):
    """The GPUs on which the rank works, by their names in CUDA_VISIBLE_DEVICES."""

    names: Sequence[str]
    found_only: int | None = None  # how many torch sees, if the planned one is not among them


@record
class NeverConnected(NamedTuple):
    """The rank has waited for the whole timeout in its first collective."""

    frames: Frames


@record
class ProgressSample(NamedTuple):
    """A rank's activity since its last report.

    Of `samples` looks at its stack during ordinary steps, `waits` found it waiting.
    """

    moved: bool
    saving: bool
    samples: int
    waits: int
    stepped: bool = False  # by an optimizer
    saving_s: float = 0


@record
class Observation(NamedTuple):
    """What a rank has seen under --verify. lead/verify.py describes the facts of each kind."""

    kind: str
    facts: Mapping[str, Any]


@record
class Watching(NamedTuple):
    """The rank's monitor thread answers requests for its stack from now on."""

    thread: int


@record
class RankWarning(NamedTuple):
    """A warning for the agent to print, as the script may have redirected the rank's streams."""

    text: str


@record
class Listening(NamedTuple):
    """The sender will save on these signals, and wants the warning ones passed on to it."""

    numbers: Sequence[int] = ()


@record
class RemoveOnSuccess(NamedTuple):
    """These paths serve only to resume. `shared` goes too, with the job's last record."""

    paths: Sequence[str]
    shared: str


@record
class AskRequeue(NamedTuple):
    """The sender has saved, and is leaving for a requeue."""


@record
class Leaving(NamedTuple):
    """The script's exit handlers have run. This comes before our own teardown, and after it."""

    in_teardown: bool


# This goes from an agent to a rank.


@record
class WantStack(NamedTuple):
    rank: int
    asks_about: Literal["gpu", "nccl"] | None = None  # Either may block, so only after a failure.


# These go from the lead to an agent.


@record
class Start(NamedTuple):
    attempt: int
    assignment: Assignment


@record
class Wait(NamedTuple):
    """The node has no ranks in this attempt."""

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
    """The store is to be stopped, so that one attempt's keys do not reach the next."""

    attempt: int


@record
class End(NamedTuple):
    result: RunResult


Order = Start | Wait | SendStacks | PassSignal | Stop | DropStore | End


# These go from an agent to the lead.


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
    trained: bool  # False if a rank has only written a file
    shares: Sequence[Sequence[int]] = ()  # rank, samples and waits, as in ProgressSample


@record
class Observed(NamedTuple):
    attempt: int
    rank: int
    observation: Observation


@record
class SavesOn(NamedTuple):
    """The script has chosen these signals as its warning, so they are no interruption."""

    attempt: int
    numbers: Sequence[int]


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
    """The agent got a signal. The outer launcher also sends this to its local agent."""

    number: int
    again: bool = False


@record
class OutOfTime(NamedTuple):
    """The job's time is nearly over, and it is to be requeued. The clock gives this to an agent."""


@record
class Loaded(NamedTuple):
    """A node that waits has finished its imports, and has tried its GPUs."""

    gpu_fault: str = ""


AttemptNews = (
    RankEnded
    | WantsRequeue
    | Stacks
    | HelperFailed
    | Done
    | StoreDropped
    | Progress
    | SavesOn
    | Observed
)


class Lost(NamedTuple):
    """A member's link has ended. The lead queues this itself; it is never sent."""

    silent: bool  # the host stopped answering, as opposed to the process ending
    fence_s: float = 0  # after this long, it is sure to run no rank


class Admitted(NamedTuple):
    """A member came late. The lead queues this before that member's messages; it is never sent."""

    member: Member
    site: Site


# These go between the lead of a packed sweep and its agents.


@record
class RunTask(NamedTuple):
    slot: int
    identity: TaskIdentity
    arguments: Sequence[str]
    folder: str


@record
class TaskEnded(NamedTuple):
    """Only a task that has `ended` is not to run again."""

    slot: int
    how: Literal["ended", "requeued", "stopped", "bad slot", "lost"]
    status: int = 0
    summary: str = ""
    progressed: bool = False


# These go through an agent's control socket.


@record
class DescribeStacks(NamedTuple):
    """A request for a description of the ranks' stacks, which StackLines answers."""

    protocol: int


@record
class DescribeFullStacks(NamedTuple):
    protocol: int


@record
class StackLines(NamedTuple):
    lines: Sequence[str]


@record
class OwnWarning(NamedTuple):
    """Our clock warns of the time limit, with this signal. With 0, it warns only listeners."""

    number: int


@record
class FromRank(NamedTuple):
    """News from a rank, or from a process below one, as under --no-python."""

    attempt: int
    news: Listening | AskRequeue


@record
class Heard(NamedTuple):
    """An agent's answer to FromRank."""

    warned: bool
