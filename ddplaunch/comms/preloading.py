"""Define the messages between an agent and its preloader, which are always of one version."""

import os
import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from ddplaunch.base.errors import say
from ddplaunch.base.options import Startup
from ddplaunch.base.processes import worker_command
from ddplaunch.base.wire import encode, record
from ddplaunch.detect.entry import Entry
from ddplaunch.plan.start import GroupOwner, Preload, StartPlan

# This goes on the command line of a preloader, or of a spawned rank.


@record
class Order(NamedTuple):
    """What a fresh interpreter is to do: preload and then fork ranks, or be one rank."""

    entry: Entry
    group: GroupOwner
    group_expected: str | None  # why the script is expected to start one
    watch: bool
    ignored_signals: Sequence[int]
    preload: Preload | None = None  # set for a preloader
    descriptors: Sequence[int] = ()  # a preloader's channel; a rank's pipes, if it has an agent

    @classmethod
    def of(cls, entry: Entry, start: StartPlan, startup: Startup, watch: bool) -> "Order":
        return cls(entry, start.group, start.group_expected, watch, startup.ignore_signals)

    def command(self) -> list[str]:
        """Build the command line. It ends with the script and its arguments, as `ps` shows it."""
        entry = self.entry
        words = [entry.target, *entry.arguments]
        if entry.kind == "program" and not self.preload:
            return words
        bare = self._replace(entry=entry._replace(arguments=()))
        return worker_command(encode(bare).decode().rstrip(), *words)

    def replace_process(self, env: Mapping[str, str]) -> NoReturn:
        is_program = self.entry.kind == "program"
        for descriptor in self.descriptors:
            os.set_inheritable(descriptor, not is_program)
        if is_program:
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these two.
                signal.signal(number, signal.SIG_DFL)
        command = self.command()
        try:
            os.execvpe(command[0], command, env)
        except OSError as error:
            say(f"cannot run {command[0]}: {error.strerror}. Check its first line and its mode.")
            os._exit(126)


# These go from an agent to its preloader.


@record
class ForkStore(NamedTuple):
    debug: bool


@record
class ForkRank(NamedTuple):
    rank: int
    variables: Mapping[str, str]
    arguments: Sequence[str]  # the script's
    cpus: Sequence[int] = ()  # the CPUs to bind the rank to


@record
class SignalRanks(NamedTuple):
    number: int
    listeners: Sequence[int]  # processes below the ranks that want warnings too


@record
class ForkPreloader(NamedTuple):
    """A task of a sweep asks for a copy of the preloader, whose pid opens the new channel."""


PreloaderOrder = ForkPreloader | ForkStore | ForkRank | SignalRanks


# These go from a preloader to its agent. A rank of None is the store.


@record
class Preloaded(NamedTuple):
    """The preloader has done its imports and is ready to fork."""

    preload: Preload  # the plan, less what turned out not to be safe


@record
class Forked(NamedTuple):
    rank: int | None
    pid: int


@record
class Exited(NamedTuple):
    rank: int | None
    pid: int
    code: int  # a signal's number, if negative
    cpu_s: float  # with that of the children which it has waited for
    highest_bytes: int  # its resident size
