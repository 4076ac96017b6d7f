"""Define what the agent and its child processes agree on, and end trees of processes."""

import ctypes
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from ddplaunch.base.debug import ignoring

WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
INTERRUPT_SIGNALS = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
RELAYED_SIGNALS = (signal.SIGTERM, *INTERRUPT_SIGNALS, *WARNING_SIGNALS)
STACK_SIGNAL = signal.SIGURG  # ignored by default, so harmless to a rank that is not yet set up
HEADER_BYTES = 4  # the length that, with any descriptors, precedes an order to the preloader
KILL_GRACE_S = 2  # after TERM, for a rank that is not at work
OUTER_VARIABLE = "DDPLAUNCH_INTERNAL_SHELL"  # a mark by which an outer launcher knows its agents
FRAMES_VARIABLE = "DDPLAUNCH_INTERNAL_FRAMES"  # the same mark, if it reads their output
TERMINAL_VARIABLE = "DDPLAUNCH_INTERNAL_TERMINAL"  # set if the outer launcher writes to a terminal
LAUNCH_VARIABLE = "DDPLAUNCH_INTERNAL_LAUNCH"  # the name of this launch in the job's record
LEAD_VARIABLE = "DDPLAUNCH_INTERNAL_LEAD"  # more addresses of the endpoint's host
WORKER_MODULE = "ddplaunch.rank.start"
OUR_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_UNKILLABLE_S, _CLEANUP_S = 5, 2
_CLEANUP_HELPERS = ("multiprocessing.resource_tracker", "torch_shm_manager")


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def exit_status(code: int) -> int:
    """Convert a return code, which is negative after a signal, to the status a shell reports."""
    return code if code >= 0 else 128 - code


def disposition(pid: int, number: int) -> Literal["default", "ignored", "caught"]:
    """Return what another process does on this signal, as far as /proc tells."""
    with ignoring(OSError), open(f"/proc/{pid}/status", "rb") as status:
        for line in status:
            if line.startswith((b"SigIgn", b"SigCgt")) and int(line[7:], 16) >> (number - 1) & 1:
                return "ignored" if line.startswith(b"SigIgn") else "caught"
    return "default"


def escape_colons(word: str) -> str:
    """Add a colon to a word of only colons, since srun splits its command line at a lone one."""
    return f"{word}:" if set(word) == {":"} else word


def unescape_colons(word: str) -> str:
    return word[1:] if set(word) == {":"} else word


def handled_signals() -> list[int]:
    """Return the signals to relay. HUP is left out if it is ignored, as under nohup."""
    ignores_hup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in RELAYED_SIGNALS if number != signal.SIGHUP or not ignores_hup]


def worker_command(*arguments: str) -> list[str]:
    return [sys.executable, "-u", "-m", WORKER_MODULE, *arguments]


def allow_many_files() -> None:
    """Raise the limit on open files, since a lead or a store has a socket for every member."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ignoring(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def die_with_parent(number: int = signal.SIGKILL) -> None:
    """Have Linux send this process a signal when its parent dies."""
    _prctl(_PR_SET_PDEATHSIG, number)


def adopt_orphans() -> None:
    """Keep even daemonised grandchildren in this process's tree."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


class Process(NamedTuple):
    pid: int
    parent: int

    def command(self) -> list[str]:
        with ignoring(OSError), open(f"/proc/{self.pid}/cmdline", "rb") as file:
            return list(map(os.fsdecode, file.read().split(b"\0")[:-1]))
        return []


def live_descendants(root: int) -> list[Process]:
    """List the processes below `root`. psutil gives up if any is hidden, as under hidepid=1."""
    children: dict[int, list[Process]] = {}
    dead = set()
    for name in filter(str.isdecimal, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with ignoring(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as stat:
            state, parent, *_ = stat.read().rpartition(b")")[2].split()
            children.setdefault(int(parent), []).append(Process(int(name), int(parent)))
            if state == b"Z":
                dead.add(int(name))
    found = children.pop(root, [])
    for process in found:
        found += children.pop(process.pid, [])
    return [process for process in found if process.pid not in dead]


def send_signal(pid: int, number: int) -> None:
    """Signal a process that may have ended already."""
    with ignoring(ProcessLookupError):
        os.kill(pid, number)


def end_descendants(
    root: int,
    spare: Callable[[int], bool] = lambda pid: False,
    may_live: Callable[[int], bool] = lambda pid: False,
) -> list[list[str]]:
    """Wait until all processes below `root` are gone, killing each once `may_live` is false.

    Return the command lines of those that were killed, apart from their own children's.
    """
    killed: dict[int, tuple[int, list[str]]] = {}  # each one's parent and command line
    began = last_chance = time.monotonic()
    while time.monotonic() < last_chance + _UNKILLABLE_S:
        alive = False
        for process in live_descendants(root):
            with ignoring(OSError):
                if spare(process.pid):
                    continue
                alive, command = True, process.command()
                # These free shared memory by themselves, once the last of its users has gone.
                cleans_up = any(part in word for word in command for part in _CLEANUP_HELPERS)
                if may_live(process.pid):
                    last_chance = time.monotonic()
                elif not cleans_up or time.monotonic() > last_chance + _CLEANUP_S:
                    killed.setdefault(process.pid, (process.parent, command))
                    os.kill(process.pid, signal.SIGKILL)
        if not alive:
            break
        time.sleep(0.01 if time.monotonic() < began + 1 else 0.1)
    return [command for parent, command in killed.values() if command and parent not in killed]
