"""Choose the command with which a shell starts its agents."""

import shutil
import sys
from collections.abc import Mapping, Sequence

from ddplaunch.base import wire
from ddplaunch.base.errors import UsageError
from ddplaunch.base.options import Options
from ddplaunch.base.processes import escape_colons
from ddplaunch.launch.container import agent_command
from ddplaunch.launch.ssh_orders import SshPlan
from ddplaunch.plan.shape import OUR_PORTS, Launch
from ddplaunch.schedulers.interface import Starter


def plan_starter(
    launch: Launch, options: Options, arguments: Sequence[str], env: Mapping[str, str]
) -> Starter:
    if launch.agents == "by scheduler":
        agent = agent_command(options.placement.run_in, arguments, deaf=True)
        return launch.allocation.steps.plan(options.placement, options.recovery, agent)
    arguments = list(map(escape_colons, arguments))  # as an agent expects them from any shell
    if launch.agents == "here":
        _require(options.placement.run_in[0], options.placement.sources["run_in"], env)
        return Starter(agent_command(options.placement.run_in, arguments), dict(env), [0], 0, True)
    _require("ssh", options.placement.sources["hosts"], env)
    command = [sys.executable, "-m", "ddplaunch.launch.over_ssh", _plan(options), *arguments]
    return Starter(
        command, dict(env), [0] * len(options.placement.hosts), 0, True, passes_signals=True
    )


def _plan(options: Options) -> str:
    count = len(options.placement.hosts)
    nodes = f"{options.placement.min_nodes or count}:{count}"
    ports = options.network.port_range or OUR_PORTS
    limits = (options.recovery.node_timeout, options.recovery.shutdown_timeout)
    plan = SshPlan(
        options.placement.hosts, nodes, (ports.start, ports.stop), options.placement.run_in, *limits
    )
    return wire.encode(plan).decode().rstrip()


def _require(program: str, source: str, env: Mapping[str, str]) -> None:
    if not shutil.which(program, path=env.get("PATH")):
        raise UsageError(f"{source} needs {program!r}, which is not on PATH. Install or load it.")
