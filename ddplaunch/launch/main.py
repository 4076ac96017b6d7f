"""This module carries out a launch, as a rank, an agent or the outer launcher."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from ddplaunch import schedulers
from ddplaunch.agent import siblings
from ddplaunch.agent.node_plan import NodePlan
from ddplaunch.base.errors import LaunchError, UsageError
from ddplaunch.base.options import Options, Startup, variable_name
from ddplaunch.base.processes import (
    FRAMES_VARIABLE,
    LAUNCH_VARIABLE,
    OUTER_VARIABLE,
    RELAYED_SIGNALS,
    TERMINAL_VARIABLE,
    WARNING_SIGNALS,
    die_with_parent,
)
from ddplaunch.comms.preloading import Order
from ddplaunch.detect.entry import Entry, check_exists
from ddplaunch.detect.script import scan
from ddplaunch.launch.starters import plan_starter
from ddplaunch.plan.prepare import RUN_ID_VARIABLE, SECRET_VARIABLE, Setup, prepare
from ddplaunch.plan.rank_config import given_run_id
from ddplaunch.plan.shape import (
    Launch,
    as_only_task,
    may_be_only_task,
    plan_launch,
    where_starter_is_missing,
)
from ddplaunch.plan.start import plan_start
from ddplaunch.plan.sweep import Sweep
from ddplaunch.report.result import Observer, RunResult

_NEED_AN_AGENT = """
    max-restarts log-dir tag-output tee redirects local-ranks-filter
    srun-args virtual-local-rank stall-timeout requeue-on spare-nodes verify
""".split()


def launch(
    options: Options,
    flags: Mapping[str, str],
    entry: Entry,
    arguments: Sequence[str],
    env: Mapping[str, str],
    observer: Observer,
    sweep: Sweep | None = None,
) -> RunResult:
    """Run the job. `arguments` are passed on to any agents, and `flags` are the same, parsed."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it were ignored, no status would be known.
    allocation = schedulers.detect(env)
    plan = plan_launch(options, env, allocation)
    if plan.given:
        _become_rank(prepare(plan, options, env), flags, entry)
    if allocation.stands_by:
        return RunResult()
    # Warnings wait for our handlers. Other signals must end us while a file server hangs.
    signal.pthread_sigmask(signal.SIG_BLOCK, WARNING_SIGNALS)
    placement = options.placement
    if (plan := where_starter_is_missing(plan, placement)).shape == "shell":
        # With either of these, the script may exist only in a container.
        if not (placement.srun_args or placement.run_in):
            check_exists(entry, env)
        return _start_agents(plan, options, arguments, env, observer)
    if may_be_only_task(plan, placement):
        plan = plan if siblings.any_come(plan) else as_only_task(plan, placement)
    return _become_agent(prepare(plan, options, env), entry, observer, sweep)


def through_python_exec(entry: Entry, startup: Startup, env: Mapping[str, str]) -> Entry:
    """Apply torchrun's PYTHON_EXEC. That python may lack ddplaunch, so it runs as a program."""
    python = env.get("PYTHON_EXEC", sys.executable)
    is_ours_alone = entry.function or startup.init == "always"  # torchrun has neither.
    if python in ("", sys.executable) or entry.kind == "program" or is_ours_alone:
        return entry
    flags = ["-u", "-m"] if entry.kind == "module" else ["-u"]
    return Entry("program", python, arguments=[*flags, entry.target, *entry.arguments])


def _start_agents(
    plan: Launch,
    options: Options,
    arguments: Sequence[str],
    env: Mapping[str, str],
    observer: Observer,
) -> RunResult:
    def in_child() -> None:
        die_with_parent(signal.SIGTERM)  # On TERM, srun kills its tasks.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, RELAYED_SIGNALS)

    signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED_SIGNALS)
    starter = plan_starter(plan, options, arguments, env)
    mark = os.urandom(4).hex()
    their_env = {SECRET_VARIABLE: os.urandom(32).hex(), **starter.env, OUTER_VARIABLE: mark}
    their_env[LAUNCH_VARIABLE] = env.get(LAUNCH_VARIABLE, "")
    if os.isatty(1):
        their_env[TERMINAL_VARIABLE] = "1"
    if starter.carries_output:
        their_env[FRAMES_VARIABLE] = mark
    process = subprocess.Popen(
        starter.command,
        env=their_env,
        stdin=subprocess.PIPE if plan.agents == "by scheduler" and os.isatty(0) else None,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=in_child,
    )
    from ddplaunch.launch.outer_launcher import OuterLauncher  # It loads while the agents start.

    return OuterLauncher(process, mark, starter, plan, env).watch(options, observer)


def _become_agent(setup: Setup, entry: Entry, observer: Observer, sweep: Sweep | None) -> RunResult:
    options, env = setup.options, setup.env
    try:
        entry = through_python_exec(given := entry, options.startup, env)
        check_exists(entry, env)
        _check_log_dir(setup.checked())
        plan = NodePlan(setup, entry, plan_start(options.startup, entry, scan(entry), env))
    except LaunchError as error:
        if setup.launch.size == 1:
            raise
        from ddplaunch.agent.participant import spread_error

        return spread_error(setup.failing(error), observer)
    signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED_SIGNALS)
    if sweep:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Tasks would take one another's input.
    preloader = plan.start_preloader()
    if sweep:
        from ddplaunch.agent.sweep_agent import run_sweep

        first = entry.arguments[: len(entry.arguments) - len(given.arguments)]  # for PYTHON_EXEC
        arguments = {task: [*first, *words] for task, words in sweep.arguments.items()}
        return run_sweep(plan, preloader, sweep._replace(arguments=arguments), observer)
    from ddplaunch.agent.main import run_agent  # It loads while the preloader imports torch.

    return run_agent(plan, preloader, observer)


def _check_log_dir(setup: Setup) -> None:
    if pattern := setup.options.logging.log_dir:
        folder = setup.launch.allocation.log_folder(pattern)
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise UsageError(
                f"cannot make {folder!r} for {setup.options.logging.sources['log_dir']}: "
                f"{error.strerror}. Name a folder that you can write to."
            ) from None


def _become_rank(setup: Setup, flags: Mapping[str, str], entry: Entry) -> NoReturn:
    """Run the script with no agent, since another launcher has made this process a rank."""
    if flag := next((name for name in _NEED_AN_AGENT if name in flags), None):
        raise UsageError(
            f"--{flag} needs ddplaunch to start the ranks, but {setup.launch.reason}. "
            "Give it to the launcher that set them, or run ddplaunch without that launcher."
        )
    check_exists(entry, setup.env)
    start = plan_start(setup.checked().options.startup, entry, scan(entry), setup.env)
    rank_env = {variable_name(name): text for name, text in flags.items()}
    if run_id := given_run_id(setup.launch):
        rank_env[RUN_ID_VARIABLE] = run_id
    for number in setup.options.startup.ignore_signals:
        signal.signal(number, signal.SIG_IGN)
    Order.of(entry, start, setup.options.startup, setup.options.recovery.watch).replace_process(
        {**setup.env, **rank_env}
    )
