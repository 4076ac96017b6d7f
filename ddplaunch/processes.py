"""What the agent and the processes under it must agree on, and how trees of them are ended."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable

WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
INTERRUPT_SIGNALS = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
RELAYED_SIGNALS = (signal.SIGTERM, *INTERRUPT_SIGNALS, *WARNING_SIGNALS)
STACK_SIGNAL = signal.SIGURG  # ignored by default, so harmless to a rank that is not yet set up
HEADER_BYTES = 4  # an order to the preloader is its length, with any descriptors, then JSON
STORE = -1  # stands for a rank in the preloader's answers
OUR_FOLDER = os.path.dirname(os.path.abspath(__file__)) + os.sep  # its frames stay out of reports

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_UNKILLABLE_S = 5


def worker_command(*arguments: str) -> list[str]:
    return [sys.executable, "-u", "-m", "ddplaunch.worker", *arguments]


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
    root: int, spare: Callable[[int], bool] = lambda pid: False, grace_s: float = 0
) -> None:
    """Kill all below `root` that outlive `grace_s`, and wait until they are gone."""
    import psutil

    kill_at = time.monotonic() + grace_s
    while time.monotonic() < kill_at + _UNKILLABLE_S:
        alive = False
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(root).children(recursive=True):
                with contextlib.suppress(psutil.Error, ProcessLookupError):
                    if not spare(process.pid) and process.status() != psutil.STATUS_ZOMBIE:
                        alive = True
                        if time.monotonic() >= kill_at:
                            process.kill()
        if not alive:
            return
        time.sleep(0.01)
