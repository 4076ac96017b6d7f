"""`ddplaunch train.py`"""

import argparse
import functools
import os
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ddplaunch import __version__
from ddplaunch.cli.parser import launcher_parser, parse
from ddplaunch.detect.entry import Entry, read_entry
from ddplaunch.errors import LaunchError, UsageError
from ddplaunch.options import Options, read_options
from ddplaunch.processes import SHELL_VARIABLE, unescape_colons
from ddplaunch.runs.observer import OBSERVER

if TYPE_CHECKING:
    from ddplaunch.history.recorder import Recorder
    from ddplaunch.runs.result import RunResult

_USAGE = """\
ddplaunch [options] train.py [args]     also train.py:main, -m MODULE, --no-python PROGRAM
       ddplaunch sbatch [options] train.py     write a job file; --submit sends it
       ddplaunch status [JOB]                  your recent runs, and why any failed
       ddplaunch logs JOB [-f]                 a job's log, or an array task's
       ddplaunch resubmit JOB [--failed]       the same job file and code again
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


class _Run:
    """One `ddplaunch train.py`, and its record."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self._entry, self._options = Entry("script", ""), Options()
        self._local_id = time.strftime("%y%m%d-%H%M%S-") + os.urandom(2).hex()

    @functools.cached_property
    def recorder(self) -> "Recorder":
        from ddplaunch.history.recorder import Recorder

        return Recorder(self._entry, self._options, self._env, self._local_id)

    def start(self, arguments: Sequence[str]) -> "RunResult | None":
        env = self._env
        if SHELL_VARIABLE in env:
            arguments = list(map(unescape_colons, arguments))
        given, words = parse(build_parser(), arguments)
        self._options = options = read_options(given, env)
        self._entry = entry = read_entry(words, options.startup.module, options.startup.no_python)
        if "PYTHONPATH" in env:
            from ddplaunch.jobfile.snapshot_paths import in_use

            if snapshot := in_use(env):
                snapshot.require()
        if options.startup.placeholders:
            from ddplaunch.cli.placeholders import filled

            entry = filled(entry, options, env, self._local_id)
        if options.logging.dry_run:
            from ddplaunch.cli.dry_run import print_plan

            ours = arguments[: len(arguments) - len(words)]
            real = [word for word in ours if word not in ("--dry-run", "--dry_run", "--json")]
            print_plan(options, entry, [*real, *words], env)
            return None
        if options.logging.json:
            raise UsageError("--json goes with --dry-run. For a run's record, use --log-dir.")
        from ddplaunch.launch import launch

        return launch(options, given, entry, arguments, env)


def main(arguments: Sequence[str], env: Mapping[str, str]) -> int:
    run = _Run(env)
    OBSERVER.set(lambda: run.recorder)
    try:
        result = run.start(arguments)
    except LaunchError as error:
        from ddplaunch.long_lines import hand_over_error

        if hand_over_error(error, env):
            return error.status
        run.recorder.refused(error)
        raise
    if result:
        run.recorder.close(result)
    return result.status if result else 0


def start(arguments: Sequence[str], env: Mapping[str, str]) -> "RunResult | None":
    """Leaves no record. None for a dry run."""
    return _Run(env).start(arguments)
