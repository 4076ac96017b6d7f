"""Choose the command with which a shell starts its agents."""

import shutil
import sys
from collections.abc import Mapping, Sequence

from ddplaunch.errors import UsageError
from ddplaunch.options import Options
from ddplaunch.plan.shape import OUR_PORTS, Launch
from ddplaunch.processes import escape_colons
from ddplaunch.remote.container import agent_command
from ddplaunch.schedulers.base import Starter


def plan_starter(
    launch: Launch, options: Options, arguments: Sequence[str], env: Mapping[str, str]
) -> Starter:
    if launch.agents == "by scheduler":
        return launch.scheduler.starter(
            options, agent_command(options.run_in, arguments, deaf=True)
        )
    arguments = list(map(escape_colons, arguments))  # as an agent expects them from any shell
    if launch.agents == "here":
        _require(options.run_in[0], options.sources["run_in"], env)
        return Starter(agent_command(options.run_in, arguments), dict(env), [0], 0, True)
    _require("ssh", options.sources["hosts"], env)
    command = [sys.executable, "-m", "ddplaunch.remote.over_ssh", _plan(options), *arguments]
    return Starter(command, dict(env), [0] * len(options.hosts), 0, True, passes_signals=True)


def _plan(options: Options) -> str:
    from ddplaunch import wire
    from ddplaunch.remote.orders import SshPlan

    nodes = f"{options.min_nodes or len(options.hosts)}:{len(options.hosts)}"
    ports = options.port_range or OUR_PORTS
    limits = (options.node_timeout, options.shutdown_timeout)
    plan = SshPlan(options.hosts, nodes, (ports.start, ports.stop), options.run_in, *limits)
    return wire.encode(plan).decode().rstrip()


def _require(program: str, source: str, env: Mapping[str, str]) -> None:
    if not shutil.which(program, path=env.get("PATH")):
        raise UsageError(f"{source} needs {program!r}, which is not on PATH. Install or load it.")
