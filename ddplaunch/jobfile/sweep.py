"""Expand a sweep into one array task for each combination of its values."""

import itertools
import math
import re

from ddplaunch.jobfile.source import Node

_MAX_TASKS = 10_000
_MAX_CHARACTERS = 4_000_000  # Slurm's default bound on a batch script


def expand(axes: dict[str, Node]) -> list[list[str]]:
    """Each task's own arguments. The last key changes fastest."""
    if not axes:
        return []
    choices = [_choices(key, node) for key, node in axes.items()]
    tasks = math.prod(map(len, choices))
    longest = sum(max(len("".join(words)) for words in axis) for axis in choices)
    if tasks > _MAX_TASKS or tasks * longest > _MAX_CHARACTERS:
        raise next(iter(axes.values())).error(
            f"this sweep is too large for one job array, which takes {_MAX_TASKS} tasks "
            "and 4 MB of arguments. Split it."
        )
    return [list(itertools.chain(*combination)) for combination in itertools.product(*choices)]


def _choices(key: str, node: Node) -> list[list[str]]:
    if not key or isinstance(node.value, str) or not node.value:
        raise node.error(f"sweep {key!r} needs a name and a list. Write it like `lr: [0.1, 0.3]`.")
    texts = node.texts(f"sweep {key}")
    if key.endswith("="):
        return [[key + text] for text in texts]
    flag = key if key.startswith("-") else f"--{key}"
    # argparse would take a separate -1e-3 for another option.
    return [[f"{flag}={text}"] if text.startswith("-") else [flag, text] for text in texts]


def array(asked: str, tasks: int, node: Node) -> str:
    """The `--array` of a sweep, of which the user may have picked some tasks, or bounded them."""
    picked = asked.partition("%")[0]
    if not picked:
        return f"0-{tasks - 1}{asked}"
    if max(map(int, re.findall("(?:^|[,-])([0-9]+)", picked))) >= tasks:
        raise node.error(f"array {asked} goes beyond the sweep. Pick from 0-{tasks - 1}.")
    return asked
