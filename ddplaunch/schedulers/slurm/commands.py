"""Call Slurm's commands, and read their answers."""

import re
import subprocess
from collections.abc import Mapping, Sequence

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError, UsageError, say

Record = dict[str, str]

RUNNING = ("RUNNING", "SIGNALING")  # A job is SIGNALING just while it is sent a signal.
_TIMEOUT_S, _RETRIES = 60, 3
_AWAY = re.compile(
    r"Unable to contact|timed out|Zero Bytes|Connection (refused|reset)|standby mode"
    r"|Communication \w+ failure|temporarily unavailable|Transport endpoint"
)
# A job's name, and everything from its command on, is the user's text, which may look like fields.
# Of that part, only a line that holds TresPerNode alone is read.
_JOB = re.compile(
    r"(?ms)^(JobId=\d+[^\n]*?) JobName=.*?\n   UserId=(.*?)^   (?:Command|WorkDir|Comment)="
    r"(?:(?:(?!^JobId=).)*?^   (TresPerNode=\S+)$)?"
)


class ControllerAway(LaunchError):
    """The controller did not answer, so the same call may work later."""


class _Interrupted(ControllerAway):
    pass


def call(
    command: Sequence[str], env: Mapping[str, str], text: str = "", folder: str | None = None
) -> str:
    """Run a Slurm command on `text` and return its output. Refusals are raised in its words."""
    try:
        done = subprocess.run(
            command,
            env=env,
            cwd=folder,
            input=text,
            capture_output=True,
            errors="surrogateescape",
            timeout=_TIMEOUT_S,
            start_new_session=True,
        )
    except FileNotFoundError:
        raise LaunchError(
            f"{command[0]} is not on PATH. Run this where Slurm's commands are installed."
        ) from None
    except subprocess.TimeoutExpired:
        raise ControllerAway(
            f"{command[0]} gave no answer in {_TIMEOUT_S} s. "
            "Check the controller with `scontrol ping`, then try again."
        ) from None
    if done.returncode < 0:  # Slurm may be signalling every process of the job just now.
        raise _Interrupted(f"{command[0]} was killed by signal {-done.returncode}. Try again.")
    if done.returncode != 0:
        refusal = (done.stderr or done.stdout).strip() or f"{command[0]} failed."
        raise (ControllerAway if _AWAY.search(refusal) else LaunchError)(refusal)
    if command[0] == "sbatch" and done.stderr:  # a site's warnings, or --test-only's estimate
        say(done.stderr.rstrip("\n"), name="")
    return done.stdout


def insist(command: Sequence[str], env: Mapping[str, str]) -> str:
    """Run a command that is safe to repeat, and retry it if a signal for the job kills it."""
    for _ in range(_RETRIES):
        with ignoring(_Interrupted):
            return call(command, env)
    return call(command, env)


def show(kind: str, name: str, env: Mapping[str, str]) -> str:
    command = ["scontrol", "--all", "--details", "show", kind]  # A partition may be hidden.
    if name:
        command.append(name)
    return insist(command, {**env, "SLURM_TIME_FORMAT": "%s"})


def show_job(job_id: str, env: Mapping[str, str]) -> list[Record]:
    """Return one record for each task of an array, or each part of a heterogeneous job."""
    return parse_jobs(show("job", job_id, env), job_id)


def show_job_if_possible(job_id: str, env: Mapping[str, str]) -> list[Record]:
    with ignoring(LaunchError):
        return show_job(job_id, env)
    return []


def parse_jobs(output: str, job_id: str) -> list[Record]:
    records: dict[str, Record] = {}
    for parts in _JOB.findall(output):
        record = dict(reversed(re.findall(r"(?<!\S)([\w:/]+)=(\S*)", " ".join(parts))))
        ids = [record.get(name) for name in ("JobId", "ArrayJobId", "HetJobId")]
        if "JobState" in record and job_id.partition("_")[0] in ids:
            records.setdefault(record["JobId"], record)
    return list(records.values())


def batch_script(job_id: str, env: Mapping[str, str]) -> str:
    """Return the text of a job's file as it was submitted."""
    return call(["scontrol", "write", "batch_script", job_id, "-"], env)


def run_on_nodes(job_id: str, command: Sequence[str], env: Mapping[str, str]) -> str:
    """Run a command once on each node, with the job's id as its agents know it as a last word."""
    if not re.fullmatch(r"[0-9]+([_+][0-9]+)?", job_id):
        raise UsageError(f"{job_id!r} is no job id. Give one as squeue shows it, such as 812.")
    # From inside another job, srun would take that job's variables for requests.
    env = {k: v for k, v in env.items() if not k.startswith("SLURM_") or k.startswith("SLURM_CONF")}
    records = show_job_if_possible(job_id.partition("+")[0], env)
    if len(records) > 1 and "ArrayJobId" in records[0]:
        raise UsageError(f"job {job_id} is an array. Name one of its tasks, as in {job_id}_0.")
    if not records or records[0]["JobState"] not in RUNNING:
        state = f"is {records[0]['JobState']}" if records else "is not known to Slurm"
        raise LaunchError(f"job {job_id} {state}. Give the id of a running job: see squeue.")
    job = records[0]  # In a heterogeneous job, the first part holds the lead.
    task = f"_{job['ArrayTaskId']}" if job.get("ArrayJobId") == job["JobId"] else ""
    srun = ["srun", "--overlap", f"--jobid={job['JobId']}", "--gres=none", "--mem=0"]
    srun += [f"--nodes={job['NumNodes']}", f"--ntasks={job['NumNodes']}", "--ntasks-per-node=1"]
    return call([*srun, *command, job["JobId"] + task], env)
