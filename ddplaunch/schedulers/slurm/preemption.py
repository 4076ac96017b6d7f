"""Find out how Slurm pre-empts a job: by its QOS's rules, or else by its partition's."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError
from ddplaunch.schedulers.slurm import commands, queue


class Rules(NamedTuple):
    requeues: bool = False
    grace_s: int = 0
    # From 24.05, a job that ends within its grace time is requeued too. If we requeued it first,
    # Slurm would do so again at its real end, and it would run twice.
    requeues_on_exit: bool = False


def rules_for(job: Mapping[str, str], env: Mapping[str, str]) -> Rules:
    with ignoring(LaunchError):
        config = commands.show("config", "", env)
        if "preempt/qos" in config:
            asking = ["sacctmgr", "-nP", "show", "qos", job["QOS"], "format=PreemptMode,GraceTime"]
            mode, _, clock = commands.insist(asking, env).upper().partition("|")
            if mode == "CLUSTER":
                mode = _found(r"(?m)^PreemptMode\s*= (\S+)", config)
            grace_s = queue.clock_seconds(clock)
        else:
            partition = commands.show("partition", job["Partition"], env)
            mode = _found(r"\bPreemptMode=(\S+)", partition)
            grace_s = int(_found(r"\bGraceTime=(\d+)", partition) or 0)
        requeues = "REQUEUE" in mode and job.get("Requeue") == "1"
        release = int(_found(r"(?m)^SLURM_VERSION\s*= (\d+)", config) or 0)
        return Rules(requeues, grace_s, requeues and release >= 24)
    return Rules()


def _found(pattern: str, text: str) -> str:
    return next(iter(re.findall(pattern, text)), "")
