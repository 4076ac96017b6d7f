"""`ddplaunch stacks JOBID`"""

import argparse
import json
import sys
from collections.abc import Mapping, Sequence

from ddplaunch.errors import LaunchError
from ddplaunch.schedulers.slurm.running_job import run_on_nodes


def main(arguments: Sequence[str], env: Mapping[str, str]) -> int:
    parser = argparse.ArgumentParser(
        "ddplaunch stacks",
        description="Show where every rank of a running job stands, without disturbing it.",
    )
    parser.add_argument("job", metavar="JOBID", help="as squeue shows it, such as 812 or 812_3")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    parsed = parser.parse_args(arguments)
    if parsed.here:
        _ask_here(parsed.job)
        return 0
    answers = _ask_nodes(parsed.job, env)
    if not answers:
        raise LaunchError(
            f"no ranks of ddplaunch run in job {parsed.job}. Wait for its start-up line; "
            "a job must be started with `ddplaunch train.py` to be asked."
        )
    print("\n\n".join("\n".join(answer) or "every rank has ended" for answer in answers))
    return 0


def _ask_nodes(job_id: str, env: Mapping[str, str]) -> list[list[str]]:
    command = [sys.executable, "-m", "ddplaunch", "stacks", "--here"]
    output = run_on_nodes(job_id, lambda name: [*command, name], env)
    return [json.loads(line) for line in output.splitlines() if line.startswith("[")]


def _ask_here(job_id: str) -> None:
    """Print the answer of each launch of this job that is led from this node."""
    from ddplaunch import control, protocol

    for name in control.find_agents(job_id):
        answer = control.ask(name, protocol.DescribeStacks(protocol.VERSION))
        if isinstance(answer, protocol.StackLines):
            print(json.dumps(answer.lines))
