"""Read this machine's name, CPUs and GPUs, without torch: counting must not start CUDA."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

VISIBILITY_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class Grant(NamedTuple):
    """What a scheduler says of this node."""

    host: str | None = None
    cpus: int | None = None
    gpus: int | None = None
    gpus_per_task: bool = False


class Gpus(NamedTuple):
    visible: tuple[str, ...]  # indices, UUIDs or MIG ids, in torch's order
    variable: str | None = None  # the one that lists them, and so the one to narrow
    allocated: int | None = None  # the scheduler's count for the whole node
    per_task: bool = False  # each task of the node has GPUs of its own


class Machine(NamedTuple):
    host: str
    cpus: int
    allocated_cpus: int | None
    gpus: Gpus


def read_machine(env: Mapping[str, str], grant: Grant) -> Machine:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return Machine(
        grant.host or os.uname().nodename,
        cpus or 1,
        grant.cpus,
        read_gpus(env, grant, _count_devices("/dev", r"nvidia[0-9]+"), _count_amd_gpus()),
    )


def _count_devices(folder: str, pattern: str) -> int:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    paths = (f"{folder}/{name}" for name in names if re.fullmatch(pattern, name))
    return sum(os.access(path, os.R_OK | os.W_OK) for path in paths)  # honours device cgroups


def _count_amd_gpus() -> int:
    return _count_devices("/dev/dri", r"renderD[0-9]+") if os.path.exists("/dev/kfd") else 0


def _entries(text: str) -> tuple[str, ...]:
    """As the driver reads the list: up to its first invalid entry, such as -1 or NoDevFiles."""
    valid = []
    for entry in text.split(","):
        if not re.fullmatch(r"[0-9]+|(GPU|MIG)-\S+", entry.strip()):
            break
        valid.append(entry.strip())
    return tuple(valid)


def read_gpus(env: Mapping[str, str], grant: Grant, nvidia_devices: int, amd_devices: int) -> Gpus:
    # Slurm sets ROCR_VISIBLE_DEVICES on any vendor's node, but only ROCm reads it.
    names = ("CUDA_VISIBLE_DEVICES",) if nvidia_devices else VISIBILITY_VARIABLES
    variable = next((name for name in names if name in env), None)
    if variable:
        visible = _entries(env[variable])
    else:
        visible = tuple(map(str, range(nvidia_devices or amd_devices)))
    if amd_devices and "ROCR_VISIBLE_DEVICES" in env:  # it filters first; the others index the rest
        visible = visible[: len(_entries(env["ROCR_VISIBLE_DEVICES"]))]
    per_task = grant.gpus_per_task or (grant.gpus or 0) > len(visible)
    return Gpus(visible, variable, grant.gpus, per_task)
