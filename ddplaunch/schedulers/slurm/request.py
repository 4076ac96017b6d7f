"""Describe what a running job was given as options of sbatch, for sites with no accounting."""

import re
from collections.abc import Mapping

from ddplaunch.schedulers.slurm import commands

_FIELDS = {
    "partition": "Partition", "account": "Account", "qos": "QOS", "time": "TimeLimit",
    "exclude": "ExcNodeList", "nodelist": "ReqNodeList", "constraint": "Features",
    "reservation": "Reservation", "mem": "MinMemoryNode", "mem-per-cpu": "MinMemoryCPU",
}  # fmt: skip
_UNSET = ("", "0", "(null)", "UNLIMITED", "Partition_Limit")
# Slurm sets each of these variables only if the option was given.
_VARIABLES = "gpus gpus-per-node gpus-per-task cpus-per-gpu mem-per-gpu ntasks-per-node".split()


def request_of(job_id: str, env: Mapping[str, str]) -> dict[str, str]:
    """Return the options' values by their long names. That of a switch is empty."""
    job = next(iter(commands.show_job_if_possible(job_id, env)), {})
    if not job or "HetJobId" in job:
        return {}
    found = {name: job.get(field, "") for name, field in _FIELDS.items()}
    found |= {name: env.get(f"SLURM_{name.upper().replace('-', '_')}", "") for name in _VARIABLES}
    counts = {"nodes": job.get("NumNodes", "1"), "cpus-per-task": job.get("CPUs/Task", "1")}
    if job.get("NumTasks") != counts["nodes"] and not found["ntasks-per-node"]:
        counts["ntasks"] = job.get("NumTasks", "1")
    found |= {name: count for name, count in counts.items() if count not in ("1", "N/A")}
    if not found["gpus-per-node"]:
        found["gres"] = re.sub("gres[:/]", "", job.get("TresPerNode", "")).replace("=", ":")
    found = {name: value for name, value in found.items() if value not in _UNSET}
    # Before Slurm had a field for it, an exclusive job was one that might not be oversubscribed.
    old = {"NO": "node", "USER": "user", "MCS": "mcs"}.get(job.get("OverSubscribe", ""), "no")
    exclusive = (env.get("SLURM_JOB_EXCLUSIVE") or job.get("Exclusive") or old).lower()
    return found if exclusive == "no" else found | {"exclusive": exclusive.removeprefix("node")}
