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
