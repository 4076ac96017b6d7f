"""Expand a sweep into one task for each combination of its values."""

import itertools
import json
import math
import re

from ddplaunch.base.errors import UsageError
from ddplaunch.jobs.jobfile import units
from ddplaunch.jobs.jobfile.source import Node, from_python

Combination = dict[str, str]  # a task's value for each key, as the key was typed

MAX_TASKS = 10_000
_MAX_CHARACTERS = 4_000_000  # This is Slurm's default bound on a batch script.
_CLOSING = {"[": "]", "(": ")", "{": "}"}


def expand(listed: Node | None, axes: dict[str, Node]) -> list[Combination]:
    """Pair each listed combination with every choice from the axes, the last changing fastest."""
    factors = [_combinations(listed, set(axes))] if listed else []
    factors += [_choices(key, node) for key, node in axes.items()]
    if not factors:
        return []
    tasks = math.prod(map(len, factors))
    longest = sum(max(len("".join(arguments(each))) for each in factor) for factor in factors)
    if tasks > MAX_TASKS or tasks * longest > _MAX_CHARACTERS:
        raise (listed or next(iter(axes.values()))).error(
            f"this sweep is too large for one job, which takes {MAX_TASKS} tasks "
            "and 4 MB of arguments. Split it."
        )
    return [
        {key: text for part in parts for key, text in part.items()}
        for parts in itertools.product(*factors)
    ]


def _choices(key: str, node: Node) -> list[Combination]:
    if not key or isinstance(node.value, str) or not node.value:
        raise node.error(f"sweep {key!r} needs a name and a list. Write it like `lr: [0.1, 0.3]`.")
    return [{key: text} for text in node.texts(f"sweep {key}")]


def _combinations(listed: Node, overridden: set[str]) -> list[Combination]:
    example = "Write each like `- {lr: 0.1, seed: 0}`."
    if not isinstance(listed.value, list) or not listed.value:
        raise listed.error(f"sweep lists no combination. {example}")
    combinations = []
    for item in listed.value:
        if not isinstance(item.value, tuple):
            raise item.error(f"a sweep that is a list takes combinations. {example}")
        fields = item.fields("a combination")
        for key, node in fields.items():
            # YAML reads {lr:0.1} and {lr=0.1} as a key with no value.
            if not key or (node.null and not node.value):
                raise node.error(f"sweep {key!r} needs a name, a colon and a value. {example}")
        combinations.append({k: n.text(f"sweep {k}") for k, n in fields.items() if not n.null})
    if not any(overridden & set(each) for each in combinations):
        return combinations
    rests = (tuple(p for p in each.items() if p[0] not in overridden) for each in combinations)
    return list(map(dict, dict.fromkeys(rests)))


def arguments(combination: Combination) -> list[str]:
    """Return the words that a task adds to the script's arguments."""
    words = []
    for key, text in combination.items():
        flag = key if key.startswith("-") else f"--{key}"
        if key.endswith("="):
            words.append(key + text)
        else:  # argparse would take a separate -1e-3 for another option.
            words += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return words


def bare_key(key: str) -> str:
    """Reduce `--lr`, `lr=` and Hydra's `+lr=` to `lr`."""
    return key.lstrip("-+").removesuffix("=")


def read_flag(node: Node) -> tuple[str, Node]:
    """Return the key and the values of `--sweep KEY=A,B`. The key may end in "=" itself."""
    if not (match := re.fullmatch("([^=]+=?)=(.+)", node.text("sweep"), re.DOTALL)):
        raise node.error(f"{node.value!r} has no name or no value. Write --sweep lr=0.1,0.3.")
    return match[1], Node(node.where, split_values(Node(node.where, match[2])))


def as_line(combination: Combination) -> str:
    return json.dumps(combination, ensure_ascii=False)


def read_lines(path: str) -> Node:
    """Read a list of combinations, with a JSON object on each line. Numbers stay as typed."""
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(2 * _MAX_CHARACTERS)
            if file.read(1):
                raise UsageError(f"{path} is too large for one sweep. Split it.")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    items = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                fields = {**json.loads(line, parse_int=str, parse_float=str)}
                items.append(from_python(fields, f"{path}, line {number}"))
        except (ValueError, TypeError, RecursionError):
            fix = 'Write it like {"lr": 0.1, "model": "small"}.'
            raise UsageError(f"{path}, line {number}: this is no JSON object. {fix}") from None
    if not items:
        raise UsageError(f"{path} lists no task. Write a JSON object for each, one on a line.")
    return Node(path, items)


def split_values(node: Node) -> list[Node]:
    """Split the values of `--sweep KEY=A,B` at the commas outside brackets and quotes."""
    text = node.text("sweep")
    values, awaited = [""], list[str]()
    for character in text:
        if awaited[-1:] == [character]:
            awaited.pop()
        elif awaited[-1:] in (["'"], ['"']):
            pass
        elif character in _CLOSING:
            awaited.append(_CLOSING[character])
        elif character in "'\"" and not values[-1][-1:].isalnum():  # It is no apostrophe.
            awaited.append(character)
        elif character == "," and not awaited:
            values.append("")
            continue
        values[-1] += character
    if awaited and "," in values[-1]:
        raise node.error(
            f"{values[-1]!r} lacks a closing {awaited[-1]}, so it is unclear where it ends. "
            "Close it, or list the values in a YAML file."
        )
    return [Node(node.where, value) for value in values]


def chosen(combinations: list[Combination], numbers: str) -> list[str]:
    """Return the tasks that `--tasks` leaves. A job's other sweeps may have more of them."""
    tasks = list(map(str, range(len(combinations))))
    return sorted({*tasks}.intersection(units.array_tasks(numbers)), key=int) if numbers else tasks


def values_of(combinations: list[Combination]) -> dict[str, dict[str, str]]:
    """Return what `status` shows of each task."""
    return {
        str(task): {bare_key(key): value for key, value in combination.items()}
        for task, combination in enumerate(combinations)
    }


def array(asked: str, tasks: int, node: Node) -> str:
    """Return a sweep's `--array`, in which the user may have picked tasks or bounded them."""
    picked = asked.partition("%")[0]
    if not picked:
        return f"0-{tasks - 1}{asked}"
    if max(map(int, re.findall("(?:^|[,-])([0-9]+)", picked))) >= tasks:
        raise node.error(f"array {asked} goes beyond the sweep. Pick from 0-{tasks - 1}.")
    return asked
