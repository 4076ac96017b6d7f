"""Our errors, and the one way in which we speak to the user."""

import sys


class LaunchError(RuntimeError):
    """An error of ours. The message names the cause and ends with the fix."""

    status = 1


class UsageError(LaunchError):
    """A wrong flag, variable or job file."""

    status = 2


class RankError(RuntimeError):
    """A rank started by `spawn` failed. The message holds its traceback."""

    def __init__(self, message: str, rank: int | None = None, status: int = 1) -> None:
        super().__init__(message)
        self.rank = rank
        self.status = status


def error_of_status(status: int, message: str) -> LaunchError:
    """An error that has come from another process."""
    return (UsageError if status == UsageError.status else LaunchError)(message)


def cause_and_fix(message: str) -> tuple[str, str]:
    """The last sentence of each error and warning of ours is its fix."""
    cause, _, fix = message.rpartition(". ")
    return (f"{cause}.", fix) if cause else (message, "")


def say(text: str) -> None:
    """Write to standard error in one piece; standard output is the user's."""
    sys.stderr.write(f"ddplaunch: {text}\n")
    sys.stderr.flush()
