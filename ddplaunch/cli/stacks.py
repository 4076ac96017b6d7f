"""`ddplaunch stacks JOBID`"""

import argparse
import json
import re
import sys
from collections.abc import Mapping, Sequence

from ddplaunch.errors import LaunchError, UsageError
from ddplaunch.schedulers.slurm import commands


def main(arguments: Sequence[str], env: Mapping[str, str]) -> int:
    parser = argparse.ArgumentParser(
        "ddplaunch stacks",
        description="Show where every rank of a running job stands, without disturbing it.",
    )
    parser.add_argument("job", metavar="JOBID", help="as squeue shows it, such as 812 or 812_3")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    parsed = parser.parse_args(arguments)
    if parsed.here:
        from ddplaunch.control import look

        print("".join(json.dumps(answer) + "\n" for answer in look(parsed.job)), end="")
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
    if not re.fullmatch(r"[0-9]+([_+][0-9]+)?", job_id):
        raise UsageError(f"{job_id!r} is no job id. Give one as squeue shows it, such as 812.")
    # From inside another job, srun would take that job's variables for requests.
    env = {k: v for k, v in env.items() if not k.startswith("SLURM_") or k.startswith("SLURM_CONF")}
    records = commands.show("job", job_id.partition("+")[0], env)
    if len(records) > 1 and "ArrayJobId" in records[0]:
        raise UsageError(f"job {job_id} is an array. Name one of its tasks, as in {job_id}_0.")
    if not records or records[0]["JobState"] != "RUNNING":
        state = f"is {records[0]['JobState']}" if records else "is not known to Slurm"
        raise LaunchError(f"job {job_id} {state}. Give the id of a running job: see squeue.")
    job = records[0]  # of a heterogeneous job, the part that holds the lead
    name = f"{job['ArrayJobId']}_{job['ArrayTaskId']}" if "ArrayJobId" in job else job["JobId"]
    srun = ["srun", "--overlap", f"--jobid={job['JobId']}", "--gres=none", "--mem=0"]
    srun += [f"--nodes={job['NumNodes']}", f"--ntasks={job['NumNodes']}", "--ntasks-per-node=1"]
    output = commands.call(
        [*srun, sys.executable, "-m", "ddplaunch", "stacks", "--here", name], env
    )
    return [json.loads(line) for line in output.splitlines() if line.startswith("[")]
