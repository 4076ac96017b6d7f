"""Carry out a launch, in whichever shape it has.

Imports are late on purpose: torch is the slow part, so the preloader must start on it first.
"""

import os
import signal
from collections.abc import Mapping, Sequence
from typing import NoReturn

from ddplaunch.detect.entry import Entry, check_exists
from ddplaunch.detect.machine import read_machine
from ddplaunch.errors import LaunchError, UsageError
from ddplaunch.options import Options, variable_name
from ddplaunch.plan.devices import plan_devices
from ddplaunch.plan.environment import node_environment
from ddplaunch.plan.shape import Launch, plan_launch
from ddplaunch.processes import RELAYED_SIGNALS, WARNING_SIGNALS, worker_command

_NEED_AN_AGENT = (
    *("max-restarts", "log-dir", "tag-output", "tee", "redirects", "local-ranks-filter"),
    *("srun-args", "virtual-local-rank"),
)


def launch(
    options: Options,
    flags: Mapping[str, str],
    entry: Entry,
    arguments: Sequence[str],
    env: Mapping[str, str],
) -> int:
    """`arguments` are for the agents of a step; `flags` are the same, parsed."""
    plan = plan_launch(options, env)
    if plan.given:
        _become_rank(plan, options, flags, entry, env)
    if plan.job and plan.job.terminal_tasks and env.get("SLURM_PROCID") != "0":
        return 0  # under `srun --pty ddplaunch`, the task with the terminal runs all the ranks
    signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED_SIGNALS)  # until there are handlers
    if plan.shape == "shell":
        return _start_step(plan, options, entry, arguments, env)
    return _start_agent(plan, options, entry, env)


def _start_step(
    plan: Launch, options: Options, entry: Entry, arguments: Sequence[str], env: Mapping[str, str]
) -> int:
    from ddplaunch.schedulers.slurm.allocation import find_step, without_srun
    from ddplaunch.shell import run_step

    assert plan.job is not None
    if not options.srun_args:  # else the script may exist only in the step's container
        check_exists(entry, env)
    if in_place := without_srun(plan, env):
        return _start_agent(in_place, options, entry, env)
    return run_step(find_step(plan.job, options, arguments, env), plan.job, options, env)


def _start_agent(plan: Launch, options: Options, entry: Entry, env: Mapping[str, str]) -> int:
    from ddplaunch.agent.preloader_client import start_preloader

    machine, preloader = read_machine(env), None
    try:
        check_exists(entry, env)
        local = plan_devices(plan, options, machine)
        _check_log_dir(options)
        will_fork = entry.kind != "program" and options.start != "spawn"
        preloader = start_preloader(entry, node_environment(env, local, options), will_fork)

        from ddplaunch.detect.script import scan
        from ddplaunch.plan.start import plan_start

        start = plan_start(options, entry, scan(entry), env)
    except LaunchError as error:
        if preloader:
            preloader.kill()
        if plan.size == 1:
            raise
        from ddplaunch.agent.main import spread_error

        return spread_error(error, plan, options, env, machine.host)
    from ddplaunch.agent.main import run_agent
    from ddplaunch.agent.setup import Setup

    return run_agent(Setup(plan, options, env, entry, machine.host, local, start), preloader)


def _check_log_dir(options: Options) -> None:
    if options.log_dir:
        try:
            os.makedirs(options.log_dir, exist_ok=True)
        except OSError as error:
            raise UsageError(
                f"cannot make {options.log_dir!r} for {options.sources['log_dir']}: "
                f"{error.strerror}. Name a folder that you can write to."
            ) from None


def _become_rank(
    plan: Launch, options: Options, flags: Mapping[str, str], entry: Entry, env: Mapping[str, str]
) -> NoReturn:
    """Another launcher has made this process a rank, so there is no agent."""
    import json

    from ddplaunch.detect.script import scan
    from ddplaunch.plan.start import plan_start

    if flag := next((name for name in _NEED_AN_AGENT if name in flags), None):
        raise UsageError(
            f"--{flag} needs ddplaunch to start the ranks, but {plan.reason}. "
            "Give it to the launcher that set them, or run ddplaunch without that launcher."
        )
    check_exists(entry, env)
    plan_devices(plan, options, read_machine(env))
    start = plan_start(options, entry, scan(entry), env)
    rank_env = {variable_name(name): text for name, text in flags.items()}
    for number in WARNING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    order = json.dumps([entry[:3], start.group, start.group_expected, []])
    command = worker_command("rank", order, *entry.arguments)
    if entry.kind == "program":
        command = [entry.target, *entry.arguments]
    os.execvpe(command[0], command, {**env, **rank_env})
