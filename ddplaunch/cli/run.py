"""`ddplaunch train.py` launches a script."""

import argparse
import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence

from ddplaunch import __version__, schedulers
from ddplaunch.base.errors import LaunchError, UsageError
from ddplaunch.base.options import Options, read_options
from ddplaunch.base.processes import LAUNCH_VARIABLE, OUTER_VARIABLE, unescape_colons
from ddplaunch.cli.parser import launcher_parser, parse
from ddplaunch.comms.framing import hand_over_error
from ddplaunch.detect.entry import Entry, read_entry
from ddplaunch.jobs.history.recorder import Recorder, launch_key
from ddplaunch.jobs.jobfile import placeholders, snapshot_paths
from ddplaunch.launch.main import launch
from ddplaunch.plan.shape import plan_launch

_USAGE = """\
ddplaunch [options] train.py [args]     also train.py:main, -m MODULE, --no-python PROGRAM
       ddplaunch sbatch [options] train.py     write a job file; --submit sends it
       ddplaunch status [JOB]                  your recent runs, and why any failed
       ddplaunch logs JOB [-f]                 a job's log, or an array task's
       ddplaunch usage JOB                     where its time and memory went, and what to ask for
       ddplaunch resubmit JOB [--failed]       again, with --new-code, --time or --mem if given
       ddplaunch doctor [options]              check an allocation before training in it
       ddplaunch stacks [--full] [JOBID]       where every rank of a running job stands"""
_DESCRIPTION = (
    "Start a PyTorch distributed job: on this machine, in a Slurm job, or on several hosts."
)
# A script's help is wanted once, and from here.
_ONE_RANK = {"standalone": "1", "nproc-per-node": "1", "quiet": "1"}
_OF_THE_ENTRY = {"module", "no-python", "dry-run"}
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
    local_id = time.strftime("%y%m%d-%H%M%S-") + os.urandom(2).hex()
    # This recorder is replaced below, unless the command line is wrong.
    recorder = Recorder(Entry("script", ""), Options(), env, local_id)
    if OUTER_VARIABLE in env:
        arguments = list(map(unescape_colons, arguments))
    try:
        given, words = parse(build_parser(), arguments)
        options = read_options(given, env)
        entry = read_entry(words, options.startup.module, options.startup.no_python)
        if OUTER_VARIABLE not in env:
            env = {**env, LAUNCH_VARIABLE: f"{launch_key(entry, env)} {local_id}"}
        recorder = Recorder(entry, options, env, local_id)
        if snapshot := snapshot_paths.in_use(env):
            snapshot.require()
            entry, env = snapshot.entry_as_submitted(entry), snapshot.on_path(env)
        if list(entry.arguments) == ["--help"] and not (
            options.placement.run_in or OUTER_VARIABLE in env
        ):
            options = read_options(
                {**_ONE_RANK, **{k: given[k] for k in given.keys() & _OF_THE_ENTRY}}, {}
            )
        ours, sweep = arguments[: len(arguments) - len(words)], None
        if options.placement.pack:
            from ddplaunch.cli.sweep import read_sweep  # It loads YAML.

            sweep, more = read_sweep(
                entry, options, env, recorder, _values(entry, options, env, local_id)
            )
            arguments = [*(word for word in ours if word != "--"), *more, "--", *words]
        elif options.startup.placeholders:
            values = _values(entry, options, env, local_id)
            entry = entry._replace(arguments=placeholders.fill_in(entry.arguments, values))
        if options.logging.dry_run:
            from ddplaunch.cli.dry_run import print_plan  # It is a command of its own.

            real = [word for word in ours if word not in ("--dry-run", "--dry_run", "--json")]
            print_plan(options, entry, [*real, *words], env)
            return 0
        if options.logging.json:
            raise UsageError("--json goes with --dry-run. For a run's record, use --log-dir.")
        result = launch(options, given, entry, arguments, env, recorder, sweep)
    except LaunchError as error:
        if hand_over_error(error, env):
            return error.status
        recorder.refused(error)
        raise
    recorder.close(result)
    if result.requeue and not result.status and OUTER_VARIABLE not in env:
        schedulers.detect(env).job.end_script()
    return result.status


def _values(
    entry: Entry, options: Options, env: Mapping[str, str], local_id: str
) -> Callable[[str], str]:
    """Return what gives the job's own placeholders their values, the same on every node."""
    known = placeholders.of_slurm_job(env)

    def job_outside_slurm() -> str:
        if options.placement.pack:  # Only the lead fills them in.
            return env[LAUNCH_VARIABLE].partition(" ")[2]
        shared = (options.network.rdzv_id, env.get("TORCHELASTIC_RUN_ID"), env.get(OUTER_VARIABLE))
        if name := next((each for each in shared if each and each != "none"), None):
            return name
        if plan_launch(options, env, schedulers.detect(env)).size > 1:
            raise UsageError(
                "{job} needs a name that all of this launch's processes know. "
                "Give them the same --rdzv-id."
            )
        return local_id

    def of_the_job(name: str) -> str:
        if name == "code":
            snapshot = snapshot_paths.in_use(env)
            return snapshot.place_of(os.getcwd()) if snapshot else os.getcwd()
        defaults = {"task": "0", "name": placeholders.name_of(entry)}
        return known.get(name) or defaults.get(name) or job_outside_slurm()

    return functools.cache(of_the_job)
