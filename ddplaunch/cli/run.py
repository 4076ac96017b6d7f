"""`ddplaunch train.py`"""

import argparse
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ddplaunch import __version__
from ddplaunch.cli.parser import launcher_parser, parse
from ddplaunch.detect.entry import read_entry
from ddplaunch.errors import LaunchError, UsageError
from ddplaunch.options import read_options
from ddplaunch.processes import SHELL_VARIABLE, unescape_colons

if TYPE_CHECKING:
    from ddplaunch.runs.result import RunResult

_USAGE = """\
ddplaunch [options] train.py [args]     also train.py:main, -m MODULE, --no-python PROGRAM
       ddplaunch sbatch [options] train.py     write a job file; --submit sends it
       ddplaunch doctor [options]              check an allocation before training in it
       ddplaunch stacks [--full] [JOBID]       where every rank of a running job stands"""
_DESCRIPTION = (
    "Start a PyTorch distributed job: on this machine, in a Slurm job, or on several hosts."
)
_EXAMPLES = """\
Every option has a variable, such as DDPLAUNCH_DEVICE=cpu. A flag beats a variable.

examples:
  ddplaunch train.py --lr 3e-4                       one rank for each GPU, here or in the job
  ddplaunch --nproc-per-node 4 --device cpu train.py
  ddplaunch --max-restarts 3 --timeout 10m --log-dir logs train.py
  ddplaunch --nnodes 2 --rdzv-endpoint hostA:29400 train.py        on each of two hosts
  ddplaunch --dry-run train.py                       what would happen, and why"""


def build_parser() -> argparse.ArgumentParser:
    parser = launcher_parser("ddplaunch", _USAGE, _DESCRIPTION, _EXAMPLES)
    parser.add_argument("--version", action="version", version=f"ddplaunch {__version__}")
    return parser


def main(arguments: Sequence[str], env: Mapping[str, str]) -> int:
    try:
        result = start(arguments, env)
    except LaunchError as error:
        from ddplaunch.long_lines import hand_over_error

        if not hand_over_error(error, env):
            raise
        return error.status
    return result.status if result else 0


def start(arguments: Sequence[str], env: Mapping[str, str]) -> "RunResult | None":
    """None for a dry run."""
    if SHELL_VARIABLE in env:
        arguments = list(map(unescape_colons, arguments))
    given, words = parse(build_parser(), arguments)
    options = read_options(given, env)
    entry = read_entry(words, options.module, options.no_python)
    if options.dry_run:
        from ddplaunch.cli.dry_run import print_plan

        ours = arguments[: len(arguments) - len(words)]
        real = [word for word in ours if word not in ("--dry-run", "--dry_run", "--json")]
        print_plan(options, entry, [*real, *words], env)
        return None
    if options.json:
        raise UsageError("--json goes with --dry-run. For a run's record, use --log-dir.")
    from ddplaunch.launch import launch

    return launch(options, given, entry, arguments, env)
