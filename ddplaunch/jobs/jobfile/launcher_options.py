"""Check a job's launcher options and script now, so that no mistake waits in the queue."""

import os
import re
import shlex
from collections.abc import Sequence

from ddplaunch.base import parsing
from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import UsageError, say
from ddplaunch.base.options import OPTIONS, Options, Placement, read_options
from ddplaunch.detect.entry import Entry, check_exists, read_entry
from ddplaunch.jobs.jobfile import units
from ddplaunch.jobs.jobfile.directives import Directives
from ddplaunch.jobs.jobfile.source import Node, suggest

TAKE_WORDS = tuple(name for name, option in OPTIONS.items() if option.parse is parsing.words)
_HEAD_BYTES = 1 << 16
_NOT_IN_A_JOB = {
    "dry-run": "the job would start nothing. To ask Slurm about it, use --check",
    "hosts": "Slurm gives the hosts. To choose them, use sbatch's nodelist",
    "json": "it goes with --dry-run. For a run's record, use log_dir",
    "node-rank": "Slurm numbers the nodes. Drop it",
}


def refuse_in_a_job(name: str, node: Node) -> None:
    if name in _NOT_IN_A_JOB:
        raise node.error(f"{name} cannot be used: {_NOT_IN_A_JOB[name]}.")


def check_name(name: str, node: Node) -> None:
    refuse_in_a_job(name, node)
    if name not in OPTIONS:
        hint = suggest(name, OPTIONS, "See `ddplaunch --help`.")
        raise node.error(f"the launcher has no option {name!r}. {hint}")


def read(options: dict[str, Node], sbatch: Directives) -> tuple[Options, list[str]]:
    """Return the launcher's options, and the flags that set them."""
    texts: dict[str, str] = {}
    parsed = read_options(texts, {})
    for name, node in options.items():
        texts[name] = _text(name, node)
        try:  # Adding one at a time finds the line at which they stop fitting together.
            parsed = read_options(texts, {})
        except UsageError as error:
            raise node.error(str(error)) from None
    if "nnodes" in texts and ":" not in texts["nnodes"]:
        raise options["nnodes"].error(
            "nnodes takes only MIN:MAX here, as Slurm gives the nodes. "
            "Use nodes, among the job's own settings."
        )
    _check_nodes(parsed.placement, options, sbatch)

    flags = []
    for name, text in texts.items():
        if OPTIONS[name].metavar:
            flags.append(f"--{name}={text}")
        elif OPTIONS[name].parse(text.strip()):
            flags.append(f"--{name}")
    return parsed, flags


def _check_nodes(parsed: Placement, options: dict[str, Node], sbatch: Directives) -> None:
    """Check --nnodes and the spares against the fewest nodes that the job may get."""
    if "nodes" not in sbatch and sbatch.keys() & {"ntasks", "gpus", "nodelist", "nodefile"}:
        return  # Slurm works out the count.
    nodes, spares = int(str(sbatch.get("nodes", 1)).partition("-")[0]), parsed.spare_nodes
    has = f"the job {'may get only' if '-' in str(sbatch.get('nodes')) else 'has'} {nodes}"
    if spares >= nodes:
        raise options["spare-nodes"].error(
            f"spare-nodes {spares} leaves no node to work, as spares are among the job's nodes "
            f"and {has}. Raise nodes to {spares + 1} or more."
        )
    if (needed := (parsed.min_nodes or parsed.nnodes or 0) + spares) > nodes:
        with_spares = f" with {spares} spare" if spares else ""
        raise options["nnodes"].error(
            f"nnodes {options['nnodes'].text('nnodes')}{with_spares} "
            f"needs {needed} nodes, but {has}. Raise nodes to {needed}, or lower the range."
        )


def entry(script: Node, options: Options, working_folder: str) -> Entry:
    """Check and return what the job runs. A script's path starts at the working folder."""
    target = script.path("script")
    # A module or a program may be there only after the job's setup, so those are not looked for.
    if options.startup.no_python:
        _check_program(os.path.join(working_folder, target), script)
    if options.startup.module or options.startup.no_python:
        return read_entry([target], options.startup.module, options.startup.no_python)
    found = read_entry([os.path.join(working_folder, target)])
    try:
        if not options.placement.run_in:  # Under --run-in, the script may be in the image.
            check_exists(found, {})
    except UsageError as error:
        raise script.error(str(error)) from None
    _require_python(found.target, script)
    target = target.removesuffix(f":{found.function}") if found.function else target
    if target.startswith("-") or target.isidentifier():  # It would pass for a flag or a command.
        target = f"./{target}"
    return found._replace(target=target)


def _text(name: str, node: Node) -> str:
    if isinstance(node.value, list):
        return (shlex.join if name in TAKE_WORDS else ",".join)(node.texts(name))
    return units.path(node.text(name))


def _head(path: str) -> bytes:
    if os.path.isfile(path):  # A pipe would block.
        with ignoring(OSError), open(path, "rb") as file:
            return file.read(_HEAD_BYTES).removeprefix(b"\xef\xbb\xbf")
    return b""


def _has_directives(head: bytes) -> bool:
    return bool(re.search(rb"(?m)^\s*#\s*SBATCH\s+-", head))


def _require_python(path: str, script: Node) -> None:
    """Refuse a script that Python could not run, such as a job file or YAML."""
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


def _check_program(path: str, script: Node) -> None:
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
