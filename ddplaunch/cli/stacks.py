"""`ddplaunch stacks JOBID` shows the stack of every rank of a running job."""

import argparse
import json
import sys
from collections.abc import Mapping, Sequence

from ddplaunch.base.errors import LaunchError
from ddplaunch.comms import control, protocol
from ddplaunch.schedulers.slurm.commands import run_on_nodes


def main(arguments: Sequence[str], env: Mapping[str, str]) -> int:
    parser = argparse.ArgumentParser(
        "ddplaunch stacks",
        description="Show where every rank of a running job stands, without disturbing it.",
    )
    jobs = "as squeue shows it, such as 812 or 812_3; with none, what is led from this machine"
    parser.add_argument("job", metavar="JOBID", nargs="?", help=jobs)
    parser.add_argument("--full", action="store_true", help="print the whole stacks")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    parsed = parser.parse_args(arguments)
    if parsed.here:
        for answer in _ask_here(parsed.job, parsed.full):
            print(json.dumps(answer))
        return 0
    if parsed.job is None and not (answers := _ask_here(None, parsed.full)):
        raise LaunchError(
            "no run of yours is led from this machine. Ask on the lead's host, or give a job's id."
        )
    if parsed.job is not None and not (answers := _ask_nodes(parsed.job, parsed.full, env)):
        raise LaunchError(
            f"no ranks of ddplaunch run in job {parsed.job}. Wait for its start-up line; "
            "a job must be started with `ddplaunch train.py` to be asked."
        )
    print("\n\n".join("\n".join(answer) or "every rank has ended" for answer in answers))
    return 0


def _ask_nodes(job_id: str, full: bool, env: Mapping[str, str]) -> list[Sequence[str]]:
    command = [sys.executable, "-m", "ddplaunch", "stacks", "--here"]
    if full:
        command.append("--full")
    output = run_on_nodes(job_id, command, env)
    return [json.loads(line) for line in output.splitlines() if line.startswith("[")]


def _ask_here(job_id: str | None, full: bool) -> list[Sequence[str]]:
    """Return the answer of each launch whose lead is on this node."""
    request = (protocol.DescribeFullStacks if full else protocol.DescribeStacks)(protocol.VERSION)
    answers = (control.ask(name, request) for name in control.find_agents(job_id))
    return [answer.lines for answer in answers if isinstance(answer, protocol.StackLines)]
