"""Notice, before the queue, a script that Python could not run: a job file, or YAML."""

import contextlib
import os
import re
from collections.abc import Sequence

from ddplaunch.errors import say
from ddplaunch.jobfile.source import Node

_HEAD_BYTES = 1 << 16


def _head(path: str) -> bytes:
    if os.path.isfile(path):  # a pipe would block
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read(_HEAD_BYTES).removeprefix(b"\xef\xbb\xbf")
    return b""


def _has_directives(head: bytes) -> bool:
    return bool(re.search(rb"(?m)^\s*#\s*SBATCH\s+-", head))


def require_python(path: str, script: Node) -> None:
    head, name = _head(path), script.text("script")
    suffix = os.path.splitext(path)[1].lower()
    if suffix == ".py" or re.match(rb"#!.*(python|pypy|uv run)", head):
        if _has_directives(head):
            _warn_of_directives(name)
    elif _has_directives(head) or suffix in (".sbatch", ".slurm"):
        raise script.error(
            f"{name} is a job file already, not a Python script. "
            f"Submit it with `sbatch {name}`, or name the script that it runs."
        )
    elif suffix in (".yaml", ".yml"):
        raise script.error(f"{name} is YAML, not a Python script. Give it as --config {name}.")
    elif suffix == ".ipynb":
        raise script.error(f"{name} is a notebook. Export it as a Python script first.")
    elif head.startswith((b"#!", b"\x7fELF")) or suffix in (".sh", ".bash"):
        raise script.error(f"{name} is not a Python script. To run a program, add --no-python.")


def check_program(path: str, script: Node) -> None:
    if _has_directives(_head(path)):
        _warn_of_directives(script.text("script"))


def warn_if_hydra_gets_flags(path: str, swept: Sequence[str]) -> None:
    keys = [key for key in swept if not key.endswith("=") and not key.startswith("-")]
    if keys and re.search(rb"(?m)^@hydra\.main", _head(path)):
        say(
            f"warning: the sweep passes `--{keys[0]} VALUE`, which Hydra refuses. Write "
            f"`--sweep {keys[0]}==A,B`, or the key `{keys[0]}=` in a file."
        )


def _warn_of_directives(name: str) -> None:
    say(f"warning: the #SBATCH lines in {name} have no effect on this job. Give them as flags.")
