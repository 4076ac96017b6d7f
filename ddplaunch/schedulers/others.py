"""Recognise a job of several nodes under a scheduler that we cannot start agents through."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from ddplaunch.base.debug import ignoring
from ddplaunch.schedulers.interface import Nodes


def _words(text: str) -> list[str]:
    return re.findall(r"[\w.:-]+", text)


def _pairs(text: str) -> list[str]:
    return text.split()[::2]


def _file(path: str) -> list[str]:
    with ignoring(OSError):
        lines = Path(path).read_text(errors="replace").splitlines()
        return [line.split()[0] for line in lines if line.strip()]
    return []


class _Scheduler(NamedTuple):
    name: str
    hosts: str  # the variable that leads to them
    read: Callable[[str], list[str]]
    size: str = ""  # a variable that counts them
    place: str = ""  # one with this node's number or name, if the command runs on every node
    job: str = ""


# PBS, LSF and SGE start a job's script on its first node alone.
_SCHEDULERS = (
    _Scheduler(
        "SkyPilot", "SKYPILOT_NODE_IPS", _words, "SKYPILOT_NUM_NODES", "SKYPILOT_NODE_RANK",
        "SKYPILOT_TASK_ID",
    ),
    _Scheduler("SageMaker", "SM_HOSTS", _words, "", "SM_CURRENT_HOST", "TRAINING_JOB_NAME"),
    _Scheduler("PBS", "PBS_NODEFILE", _file, "PBS_NUM_NODES"),
    _Scheduler("LSF", "LSB_MCPU_HOSTS", _pairs),
    _Scheduler("LSF", "LSB_HOSTS", _words),
    _Scheduler("SGE", "PE_HOSTFILE", _file, "NHOSTS"),
)  # fmt: skip


def detect(env: Mapping[str, str]) -> Nodes | None:
    """Return the job's nodes, if some scheduler of the table has started this process."""
    for each in _SCHEDULERS:
        hosts = list(dict.fromkeys(each.read(env[each.hosts]))) if env.get(each.hosts) else []
        count, place = env.get(each.size, ""), env.get(each.place, "")
        if size := len(hosts) or (int(count) if count.isdecimal() else 0):
            numbers = {name: n for n, host in enumerate(hosts) for name in (host, str(n))}
            runs_everywhere = bool(each.place) or "PALS_RANKID" in env
            job = env.get(each.job, "")
            return Nodes(each.name, size, hosts, numbers.get(place), runs_everywhere, job)
    return None
