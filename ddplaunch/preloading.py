"""The messages between an agent and its preloader, which are always of one version."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ddplaunch.detect.entry import Entry
from ddplaunch.detect.imports import Import, Left
from ddplaunch.wire import record

if TYPE_CHECKING:  # a preloader has no use for the planning code
    from ddplaunch.plan.start import GroupOwner, StartMethod, StartPlan

# From an agent to its preloader


@record
class RunScript(NamedTuple):
    """What a rank does once it exists."""

    entry: Entry
    group: "GroupOwner"
    group_expected: str | None  # why the script is expected to start one
    calls_init: bool
    polls_stop: bool

    @classmethod
    def of(cls, entry: Entry, start: "StartPlan") -> "RunScript":
        return cls(entry, start.group, start.group_expected, start.calls_init, start.polls_stop)


@record
class Preload(NamedTuple):
    modules: Sequence[str]  # torch's own, which are known to be safe
    imports: Sequence[Import]  # each is observed, and left to the ranks if they could tell
    entry: Entry
    named: Sequence[str]  # by the user, so these may be the project's own
    rank_variables: Sequence[str]  # their names
    terminals: Sequence[int]  # the streams that may be one in a rank
    has_gpus: bool
    binds_cpus: bool


@record
class ForkStore(NamedTuple):
    debug: bool


@record
class ForkRank(NamedTuple):
    rank: int
    variables: Mapping[str, str]
    method: "StartMethod"
    script: RunScript
    cpus: Sequence[int] = ()  # to bind it to


@record
class SignalRanks(NamedTuple):
    number: int
    listeners: Sequence[int]  # processes below the ranks that want warnings too


PreloaderOrder = Preload | ForkStore | ForkRank | SignalRanks


# From a preloader to its agent. A rank of None is the store.


@record
class Preloaded(NamedTuple):
    """It is ready to fork."""

    pids: Sequence[int]  # each process that has been the preloader; the last one is it now
    loaded: Sequence[str]
    left: Sequence[Left]
    cannot_fork: str | None  # why ranks will be spawned after all


@record
class Forked(NamedTuple):
    rank: int | None
    pid: int


@record
class Exited(NamedTuple):
    rank: int | None
    pid: int
    code: int  # a signal's number, if negative
