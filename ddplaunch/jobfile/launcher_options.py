"""The launcher's part of a job: its options and its script, checked now and not after the queue."""

import os
import shlex

from ddplaunch.detect.entry import check_exists, read_entry
from ddplaunch.errors import UsageError
from ddplaunch.jobfile import units
from ddplaunch.jobfile.source import Node, suggest
from ddplaunch.options import OPTIONS, read_options

_NOT_IN_A_JOB = {
    "dry-run": "the job would start nothing. To ask Slurm about it, use --check",
    "json": "it goes with --dry-run. For a run's record, use log_dir",
    "nnodes": "Slurm gives the nodes. Use nodes, among the job's own settings",
    "node-rank": "Slurm numbers the nodes. Drop it",
}


def check_name(name: str, node: Node) -> None:
    if name in _NOT_IN_A_JOB:
        raise node.error(f"{name} cannot be used: {_NOT_IN_A_JOB[name]}.")
    if name not in OPTIONS:
        hint = suggest(name, OPTIONS, "See `ddplaunch --help`.")
        raise node.error(f"the launcher has no option {name!r}. {hint}")


def arguments(options: dict[str, Node], script: Node, working_folder: str) -> list[str]:
    """What follows `ddplaunch` in the job, up to the script's own arguments."""
    texts: dict[str, str] = {}
    parsed = read_options(texts, {})
    for name, node in options.items():
        texts[name] = _text(name, node)
        try:  # one more each time, to find the line at which they stop fitting together
            parsed = read_options(texts, {})
        except UsageError as error:
            raise node.error(str(error)) from None

    target = script.path("script")
    # A module or a program may be there only after the job's setup, so those are not looked for.
    if not (parsed.module or parsed.no_python):
        try:
            check_exists(read_entry([os.path.join(working_folder, target)]), {})
        except UsageError as error:
            raise script.error(str(error)) from None
        if target.startswith("-") or target.isidentifier():  # not an option, nor a command
            target = f"./{target}"

    flags = []
    for name, text in texts.items():
        if OPTIONS[name].metavar:
            flags.append(f"--{name}={text}")
        elif OPTIONS[name].parse(text.strip()):
            flags.append(f"--{name}")
    return [*flags, target]


def _text(name: str, node: Node) -> str:
    if isinstance(node.value, list):
        return (shlex.join if name == "srun-args" else ",".join)(node.texts(name))
    return units.path(node.text(name))
