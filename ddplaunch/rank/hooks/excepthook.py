"""Decide who prints a rank's last exception."""

import functools
import sys
from types import TracebackType

from ddplaunch.base.errors import LaunchError, say
from ddplaunch.rank import agent_pipe

PRINTING_HOOKS: list[object] = [sys.__excepthook__]


def only_prints() -> bool:
    """Tell whether the current hook does no more than print what an agent's report will show."""
    return any(sys.excepthook is hook for hook in PRINTING_HOOKS)


def report_uncaught(error: BaseException, is_shown: bool) -> None:
    """Do what Python does with an uncaught exception, but do not print one that a report shows."""
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
    if not (is_shown and only_prints()):
        sys.excepthook(type(error), error, error.__traceback__)


@functools.cache
def hide_our_tracebacks() -> None:
    """Where there is no agent, print an error of ours as its message, which says all there is."""
    theirs = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, LaunchError):
            say(f"error: {error}")
        else:
            theirs(kind, error, trace)

    if not agent_pipe.is_connected():
        sys.excepthook = hook
