"""Pick the command, and turn our errors into one line and a status."""

import os
import sys
from importlib import import_module

from ddplaunch.base.errors import LaunchError, UsageError, say
from ddplaunch.schedulers import without_inherited

COMMANDS = ("sbatch", "status", "logs", "usage", "resubmit", "doctor", "stacks")


def _fill_closed_streams() -> None:
    """Open the null device for each closed standard stream, so that no file takes its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
        name = ("stdin", "stdout", "stderr")[descriptor]
        setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", closefd=False))
    os.close(descriptor)


def main() -> int:
    _fill_closed_streams()
    command, arguments = "run", sys.argv[1:]
    if arguments and arguments[0] in COMMANDS:
        command, *arguments = arguments
    env = without_inherited(os.environ)
    try:
        if command == "run" and arguments[:1] == ["cancel"] and not os.path.exists("cancel"):
            raise UsageError(
                f"cancel is no command of ours. Use `scancel {' '.join(arguments[1:])}`."
            )
        # Only the chosen command is imported, so that a launch does not wait for the others.
        status: int = import_module(f"ddplaunch.cli.{command}").main(arguments, env)
        sys.stdout.flush()
    except LaunchError as error:
        say(f"error: {error}")
        return error.status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes it again at exit.
        return 141
    except KeyboardInterrupt:
        return 130
    return status
