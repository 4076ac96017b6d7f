"""This module chooses the command with which the outer launcher starts its agents."""

import shutil
import sys
from collections.abc import Mapping, Sequence

from ddplaunch.base import wire
from ddplaunch.base.errors import UsageError
from ddplaunch.base.options import Options
from ddplaunch.base.processes import OUTER_VARIABLE, escape_colons
from ddplaunch.launch.ssh_orders import SshPlan
from ddplaunch.plan.shape import OUR_PORTS, Launch
from ddplaunch.schedulers.interface import Starter

# Slurm signals every process of a step, and a runtime that died of that would take the agent along.
_IGNORE_SIGNALS = 'trap "" USR1 USR2 TERM INT; exec "$@"'
# Without its variables, each agent would take itself for a whole job.
_INSIDE = f"""\
if [ -z "${OUTER_VARIABLE}" ]; then
  echo "ddplaunch: error: --run-in starts with an empty environment, and so hides the job." \
"Drop --cleanenv, --containall or their like." >&2
  exit 2
fi
command -v ddplaunch >/dev/null && exec ddplaunch "$@"
for python in python3 "$0"; do
  (cd / && "$python" -c "import ddplaunch") 2>/dev/null && exec "$python" -m ddplaunch "$@"
done
echo "ddplaunch: error: on $(uname -n), there is no ddplaunch inside --run-in." \
"Install it in the image, or mount the folders of $0." >&2
exit 2"""


def agent_command(
    run_in: Sequence[str], arguments: Sequence[str], ignore_signals: bool = False
) -> list[str]:
    """Return an agent's command. A container's own ddplaunch is preferred, as it has its torch."""
    if not run_in:
        return [sys.executable, "-m", "ddplaunch", *arguments]
    outside = ["sh", "-c", _IGNORE_SIGNALS, "sh"] if ignore_signals else []
    return [*outside, *run_in, "sh", "-c", _INSIDE, sys.executable, *arguments]


def plan_starter(
    launch: Launch, options: Options, arguments: Sequence[str], env: Mapping[str, str]
) -> Starter:
    placement = options.placement
    if launch.agents == "by scheduler":
        agent = agent_command(placement.run_in, arguments, ignore_signals=True)
        return launch.allocation.steps.plan(placement, options.recovery, agent)
    # An agent expects this escaping from any outer launcher.
    arguments = list(map(escape_colons, arguments))
    if launch.agents == "here":
        _require(placement.run_in[0], placement.sources["run_in"], env)
        command = agent_command(placement.run_in, arguments)
        return Starter(command, dict(env), tasks_per_node=[0], gpus=0, carries_output=True)
    _require("ssh", placement.sources["hosts"], env)
    count, ports = len(placement.hosts), options.network.port_range or OUR_PORTS
    nodes, bounds = f"{placement.min_nodes or count}:{count}", (ports.start, ports.stop)
    plan = wire.encode(SshPlan(placement.hosts, nodes, bounds, placement.run_in, options.recovery))
    command = [sys.executable, "-m", "ddplaunch.launch.over_ssh", plan.decode().strip(), *arguments]
    return Starter(command, dict(env), tasks_per_node=[0] * count, gpus=0, carries_output=True)


def _require(program: str, source: str, env: Mapping[str, str]) -> None:
    if not shutil.which(program, path=env.get("PATH")):
        raise UsageError(f"{source} needs {program!r}, which is not on PATH. Install or load it.")
