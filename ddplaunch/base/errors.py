"""Define our errors, and print our messages to the user."""

import sys
from contextvars import ContextVar

# A call of the Python API sets this, to collect the messages that a command would print.
unsaid: ContextVar[list[str] | None] = ContextVar("unsaid", default=None)


class LaunchError(RuntimeError):
    """An error that ddplaunch reports. The message names the cause and ends with the fix."""

    status = 1


class UsageError(LaunchError):
    """An error in a flag, a variable or a job file."""

    status = 2


class RankError(RuntimeError):
    """A rank started by `spawn` or `submit` failed. The message holds its traceback."""

    def __init__(self, message: str, rank: int | None = None, status: int = 1) -> None:
        super().__init__(message)
        self.rank = rank
        self.status = status

    @classmethod
    def of(cls, summary: str, trace: str, rank: int | None, status: int) -> "RankError":
        return cls(f"{summary}\n\n{trace}".rstrip(), rank, status)


def error_of_status(status: int, message: str) -> LaunchError:
    """Rebuild an error that another process has sent as a status and a message."""
    return (UsageError if status == UsageError.status else LaunchError)(message)


def cause_and_fix(message: str) -> tuple[str, str]:
    """Split an error or warning of ours into its cause and its last sentence, the fix."""
    cause, _, fix = message.rpartition(". ")
    return (f"{cause}.", fix) if cause else (message, "")


def say(text: str, name: str = "ddplaunch: ") -> None:
    """Write a message to standard error in one piece, since standard output is the user's."""
    if (kept := unsaid.get()) is not None:
        kept.append(text)
    else:
        sys.stderr.write(f"{name}{text}\n")
        sys.stderr.flush()
