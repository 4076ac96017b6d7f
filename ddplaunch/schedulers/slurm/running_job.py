"""Run a command on every node of a running job, from outside it."""

import re
from collections.abc import Callable, Mapping

from ddplaunch.base.errors import LaunchError, UsageError
from ddplaunch.schedulers.slurm import commands


def run_on_nodes(job_id: str, command: Callable[[str], list[str]], env: Mapping[str, str]) -> str:
    """Run a command once on each node of a job, and return the output.

    `command` builds the command line from the job's id as its agents know it.
    """
    if not re.fullmatch(r"[0-9]+([_+][0-9]+)?", job_id):
        raise UsageError(f"{job_id!r} is no job id. Give one as squeue shows it, such as 812.")
    # From inside another job, srun would take that job's variables for requests.
    env = {k: v for k, v in env.items() if not k.startswith("SLURM_") or k.startswith("SLURM_CONF")}
    records = commands.show_job_if_possible(job_id.partition("+")[0], env)
    if len(records) > 1 and "ArrayJobId" in records[0]:
        raise UsageError(f"job {job_id} is an array. Name one of its tasks, as in {job_id}_0.")
    if not records or records[0]["JobState"] not in commands.RUNNING:
        state = f"is {records[0]['JobState']}" if records else "is not known to Slurm"
        raise LaunchError(f"job {job_id} {state}. Give the id of a running job: see squeue.")
    job = records[0]  # In a heterogeneous job, the first part holds the lead.
    name = job["JobId"] + (
        f"_{job['ArrayTaskId']}" if job.get("ArrayJobId") == job["JobId"] else ""
    )
    srun = ["srun", "--overlap", f"--jobid={job['JobId']}", "--gres=none", "--mem=0"]
    srun += [f"--nodes={job['NumNodes']}", f"--ntasks={job['NumNodes']}", "--ntasks-per-node=1"]
    return commands.call([*srun, *command(name)], env)
