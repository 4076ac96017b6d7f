"""Read this machine's name, CPUs and GPUs, without torch: counting must not start CUDA."""

import ctypes
import glob
import os
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ddplaunch.base.debug import ignoring

VISIBILITY_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class Grant(NamedTuple):
    """The name, CPUs and GPUs that a scheduler has given this node."""

    host: str | None = None
    cpus: int | None = None
    gpus: int | None = None
    gpus_per_task: int = 0  # as it was asked for
    unlisted_gpus: tuple[str, ...] = ()  # the numbers of our GPUs, where no variable may list them


class Gpus(NamedTuple):
    """The GPUs that this process can see, and what decides that."""

    visible: tuple[str, ...]  # indices, UUIDs or MIG ids, in torch's order
    variable: str | None = None  # the one that lists them, and so the one to narrow
    allocated: int | None = None  # the scheduler's count for the whole node
    per_task: int = 0
    among_others: bool = False  # whether a variable must yet be set to hide other jobs' GPUs
    files: tuple[str, ...] = ()  # the devices that this process may open
    problem: str | None = None  # why none is visible, if that cannot be meant


class Machine(NamedTuple):
    """This node's name, CPUs and GPUs."""

    host: str
    cpus: int
    allocated_cpus: int | None
    gpus: Gpus


def read_machine(env: Mapping[str, str], grant: Grant) -> Machine:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    nvidia, amd = nvidia_files(), amd_files()
    # Some machines make NVIDIA's device files only at their first use, and WSL has none.
    asks_nvml = not (glob.glob("/dev/nvidia[0-9]*") or amd or "CUDA_VISIBLE_DEVICES" in env)
    nvidia_count = _count_by_nvml() if asks_nvml else len(nvidia)
    gpus = read_gpus(env, grant, nvidia_count, len(amd))._replace(files=(*nvidia, *amd))
    return Machine(grant.host or os.uname().nodename, cpus or 1, grant.cpus, gpus)


def _count_by_nvml() -> int:
    """Ask NVIDIA's management library, which does not start CUDA."""
    count = ctypes.c_uint(0)
    with ignoring(OSError, AttributeError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
            nvml.nvmlShutdown()
    return count.value


def driver_has_started() -> bool:
    """Tell whether CUDA's driver has read its variables. No forked child can use it after that."""
    with ignoring(OSError, AttributeError):
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        # This call starts nothing, and fails until somebody has called cuInit.
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
    return False


def gpu_name(env: Mapping[str, str], index: int) -> str:
    """Name the GPU that torch knows by `index`, as nvidia-smi shows it within the job."""
    listed = next((listed_gpus(env[name]) for name in VISIBILITY_VARIABLES if name in env), ())
    return listed[index] if index < len(listed) else str(index)


def _listed(folder: str) -> list[str]:
    return sorted(os.listdir(folder)) if os.path.isdir(folder) else []


def _openable(paths: Iterable[str]) -> list[str]:
    """Keep the device files that this process may open."""
    # os.access honours device cgroups.
    return [path for path in paths if os.access(path, os.R_OK | os.W_OK)]


def nvidia_files(root: str = "") -> list[str]:
    names = (name for name in _listed(f"{root}/dev") if re.fullmatch(r"nvidia[0-9]+", name))
    return _openable(f"{root}/dev/{name}" for name in names)


def amd_files(root: str = "") -> list[str]:
    """List the device files of the AMD GPUs that this process may open.

    They are found by KFD's topology, since an MI300 has a render node for each partition that it
    could have.
    """
    nodes, minors = f"{root}/sys/class/kfd/kfd/topology/nodes", []
    for node in sorted(_listed(nodes), key=len) if os.path.exists(f"{root}/dev/kfd") else ():
        with ignoring(OSError), open(f"{nodes}/{node}/properties") as file:
            minors += re.findall(r"(?m)^drm_render_minor ([1-9]\d*)$", file.read())
    return _openable(f"{root}/dev/dri/renderD{minor}" for minor in minors)


def listed_gpus(text: str) -> tuple[str, ...]:
    """Read a list of GPUs as the driver does: up to an invalid entry, such as -1 or NoDevFiles."""
    valid = []
    for entry in text.split(","):
        if not re.fullmatch(r"[0-9]+|(GPU|MIG)-\S+", entry.strip()):
            break
        valid.append(entry.strip())
    return tuple(valid)


def read_gpus(env: Mapping[str, str], grant: Grant, nvidia_devices: int, amd_devices: int) -> Gpus:
    """Work out the visible GPUs from the variables, the grant and the numbers of devices."""
    # Slurm sets ROCR_VISIBLE_DEVICES on any vendor's node, but only ROCm reads it.
    names = ("CUDA_VISIBLE_DEVICES",) if nvidia_devices else VISIBILITY_VARIABLES
    variable = next((name for name in names if name in env), None)
    among_others = not variable and 0 < len(grant.unlisted_gpus) < (nvidia_devices or amd_devices)
    if variable:
        visible = listed_gpus(env[variable])
    elif among_others:
        visible = grant.unlisted_gpus
    else:
        visible = tuple(map(str, range(nvidia_devices or amd_devices or len(grant.unlisted_gpus))))
    problem = None
    if amd_devices and "ROCR_VISIBLE_DEVICES" in env and variable != "ROCR_VISIBLE_DEVICES":
        # This variable filters first, and the others index what it leaves.
        left = len(listed_gpus(env["ROCR_VISIBLE_DEVICES"]))
        fit = [not entry.isdigit() or int(entry) < left for entry in visible]
        if left and fit[:1] == [False]:
            both = " and ".join(
                f"{name}={env[name]}" for name in ("ROCR_VISIBLE_DEVICES", str(variable))
            )
            problem = f"{both} together leave no GPU, as the second counts within the first"
        visible = visible[: [*fit, False].index(False)]
    if grant.gpus and not visible and not problem:
        hidden = (
            f"{variable}={env[variable]!r} hides them" if variable else "none is NVIDIA's or AMD's"
        )
        problem = f"the job has {grant.gpus} GPUs there, but {hidden}"
    return Gpus(visible, variable, grant.gpus, grant.gpus_per_task, among_others, problem=problem)
