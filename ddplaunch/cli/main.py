"""Pick the command, and turn our errors into one line and a status."""

import gc
import os
import sys
from importlib import import_module

from ddplaunch.errors import LaunchError, say
from ddplaunch.schedulers import without_inherited

COMMANDS = ("sbatch", "doctor", "stacks")
# Scripts could have these names before the commands did.
UNLESS_A_SCRIPT = ("status", "logs", "resubmit")
_LONGEST_SCRIPT = 1 << 20


def _fill_closed_streams() -> None:
    """Else the next file that we open would be taken for one of them."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
        name = ("stdin", "stdout", "stderr")[descriptor]
        setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", closefd=False))
    os.close(descriptor)


def _is_script(path: str) -> bool:
    """A folder of logs is none, and nor is a file of notes that happens to parse."""
    if not os.path.isfile(path):
        return os.path.isfile(os.path.join(path, "__main__.py"))
    import ast

    try:
        with open(path, "rb") as file:
            source = file.read(_LONGEST_SCRIPT)
        nodes = ast.walk(ast.parse(source))
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return any(isinstance(node, ast.Call | ast.Import | ast.ImportFrom) for node in nodes)


def _is_command(word: str) -> bool:
    return word in COMMANDS or (word in UNLESS_A_SCRIPT and not _is_script(word))


def main() -> int:
    _fill_closed_streams()
    command, arguments = "run", sys.argv[1:]
    if arguments and _is_command(arguments[0]):
        command, *arguments = arguments
    env = without_inherited(os.environ)
    try:
        # Only the chosen command is imported: start-up time is a feature.
        status: int = import_module(f"ddplaunch.cli.{command}").main(arguments, env)
        sys.stdout.flush()
    except LaunchError as error:
        say(f"error: {error}")
        return error.status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes it again at exit
        return 141
    except KeyboardInterrupt:
        return 130
    finally:
        gc.freeze()  # we are about to exit, and a last search for garbage is wasted time
    return status
