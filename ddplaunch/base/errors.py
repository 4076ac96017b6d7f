"""Define our errors, and print our messages to the user."""

import sys


class LaunchError(RuntimeError):
    """An error that ddplaunch reports. The message names the cause and ends with the fix."""

    status = 1


class UsageError(LaunchError):
    """An error in a flag, a variable or a job file."""

    status = 2


class RankError(RuntimeError):
    """A rank started by `spawn` failed. The message holds its traceback."""

    def __init__(self, message: str, rank: int | None = None, status: int = 1) -> None:
        super().__init__(message)
        self.rank = rank
        self.status = status


def error_of_status(status: int, message: str) -> LaunchError:
    """Rebuild an error that another process has sent as a status and a message."""
    return (UsageError if status == UsageError.status else LaunchError)(message)


def cause_and_fix(message: str) -> tuple[str, str]:
    """Split an error or warning of ours into its cause and its last sentence, the fix."""
    cause, _, fix = message.rpartition(". ")
    return (f"{cause}.", fix) if cause else (message, "")


def say(text: str) -> None:
    """Write a message to standard error in one piece, since standard output is the user's."""
    sys.stderr.write(f"ddplaunch: {text}\n")
    sys.stderr.flush()
