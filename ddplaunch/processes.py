"""What the agent and the processes under it must agree on, and how trees of them are ended."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Literal

WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
INTERRUPT_SIGNALS = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
RELAYED_SIGNALS = (signal.SIGTERM, *INTERRUPT_SIGNALS, *WARNING_SIGNALS)
STACK_SIGNAL = signal.SIGURG  # ignored by default, so harmless to a rank that is not yet set up
HEADER_BYTES = 4  # an order to the preloader is its length, with any descriptors, then a line
KILL_GRACE_S = 2  # after TERM, for a rank that is not at work
SHELL_VARIABLE = "DDPLAUNCH_INTERNAL_SHELL"  # a mark, by which a shell knows its own agents
WORKER_MODULE = "ddplaunch.worker"
OUR_FOLDER = os.path.dirname(os.path.abspath(__file__)) + os.sep  # its frames stay out of reports

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_UNKILLABLE_S = 5


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def disposition(pid: int, number: int) -> Literal["default", "ignored", "caught"]:
    """What another process does on this signal, as far as /proc tells."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        for line in status:
            if line.startswith((b"SigIgn", b"SigCgt")) and int(line[7:], 16) >> (number - 1) & 1:
                return "ignored" if line.startswith(b"SigIgn") else "caught"
    return "default"


def worker_command(*arguments: str) -> list[str]:
    return [sys.executable, "-u", "-m", WORKER_MODULE, *arguments]


def allow_many_files() -> None:
    """A lead holds a link, and a store a connection, for every member."""
    import resource

    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def die_with_parent(number: int = signal.SIGKILL) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def adopt_orphans() -> None:
    """Keep even daemonised grandchildren in this process's tree."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def end_descendants(
    root: int,
    spare: Callable[[int], bool] = lambda pid: False,
    may_live: Callable[[int], bool] = lambda pid: False,
) -> list[list[str]]:
    """Wait until all below `root` are gone, killing each once it may no longer live.

    Returns the command lines of those that were killed, less their own children's.
    """
    import psutil

    killed: dict[int, tuple[int, list[str]]] = {}  # each one's parent and command line
    began = last_chance = time.monotonic()
    while time.monotonic() < last_chance + _UNKILLABLE_S:
        alive = False
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(root).children(recursive=True):
                with contextlib.suppress(psutil.Error, ProcessLookupError):
                    if spare(process.pid) or process.status() == psutil.STATUS_ZOMBIE:
                        continue
                    alive = True
                    if may_live(process.pid):
                        last_chance = time.monotonic()
                    else:
                        killed.setdefault(process.pid, (process.ppid(), process.cmdline()))
                        process.kill()
        if not alive:
            break
        time.sleep(0.01 if time.monotonic() < began + 1 else 0.1)
    return [command for parent, command in killed.values() if command and parent not in killed]
