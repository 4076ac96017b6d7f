"""Read where the CPUs and GPUs are from Linux's files alone, since asking CUDA would start it."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ddplaunch.base.debug import ignoring
from ddplaunch.detect.machine import Gpus, amd_files, listed_gpus, nvidia_files


class Cpu(NamedTuple):
    """One hardware thread's place in the machine."""

    number: int
    node: int  # its NUMA node
    core: int  # the lowest number among the core's hardware threads
    cache: int  # the lowest number among those that share its last level of cache


class Topology(NamedTuple):
    """The layout of this machine's CPUs and GPUs over its NUMA nodes."""

    cpus: Sequence[Cpu]  # those that this process may use
    sockets: Mapping[int, int]  # by NUMA node
    gpu_nodes: Sequence[int | None]  # for each visible GPU, if it is known


def read_topology(
    gpus: Gpus, env: Mapping[str, str], mask: Collection[int], root: str = ""
) -> Topology:
    system = Path(f"{root}/sys/devices/system")
    nodes = {
        int(path.name[4:]): _cpu_list(path / "cpulist") for path in system.glob("node/node[0-9]*")
    }
    nodes = {node: members for node, members in nodes.items() if members} or {0: sorted(mask)}
    cpus = [
        _read_cpu(system / f"cpu/cpu{number}", number, node)
        for node, members in sorted(nodes.items())
        for number in members
        if number in mask
    ]
    sockets = {
        node: int(_text(system / f"cpu/cpu{members[0]}/topology/physical_package_id") or 0)
        for node, members in nodes.items()
    }
    if len(nodes) == 1:  # With one NUMA node, a device's own file says -1.
        return Topology(cpus, sockets, [*nodes] * len(gpus.visible))
    devices = _nvidia(root) or _amd(gpus, env, root)
    return Topology(cpus, sockets, [_node_of(_pick(entry, devices)) for entry in gpus.visible])


def _text(path: Path) -> str:
    with ignoring(OSError):
        return path.read_text().strip()
    return ""


def _cpu_list(path: Path) -> list[int]:
    spans = re.findall(r"(\d+)(?:-(\d+))?", _text(path))
    return [n for first, last in spans for n in range(int(first), int(last or first) + 1)]


def _read_cpu(folder: Path, number: int, node: int) -> Cpu:
    caches = sorted(folder.glob("cache/index[0-9]"))  # The last level of cache sorts last.
    sharing = _cpu_list(caches[-1] / "shared_cpu_list") if caches else []
    siblings = _cpu_list(folder / "topology/thread_siblings_list")
    return Cpu(number, node, min(siblings, default=number), min(sharing, default=0))


class _Device(NamedTuple):
    uuid: str
    folder: Path


def _nvidia(root: str) -> list[_Device]:
    """List the GPUs that we may open in bus order, which is how CUDA numbers those of one model."""
    ours, devices = set(map(os.path.basename, nvidia_files(root))), []
    for folder in sorted(Path(f"{root}/proc/driver/nvidia/gpus").glob("*")):
        facts = dict(re.findall(r"(?m)^(.+?):\s*(\S+)", _text(folder / "information")))
        if f"nvidia{facts.get('Device Minor')}" in ours:
            on_bus = Path(f"{root}/sys/bus/pci/devices", folder.name.lower())
            devices.append(_Device(facts.get("GPU UUID", ""), on_bus))
    return devices


def _amd(gpus: Gpus, env: Mapping[str, str], root: str) -> list[_Device | None]:
    names = map(os.path.basename, amd_files(root))
    devices = [_Device("", Path(f"{root}/sys/class/drm/{name}/device")) for name in names]
    # This variable filters first, and the others index what it leaves.
    first = "ROCR_VISIBLE_DEVICES"
    if first in env and gpus.variable != first:
        return [_pick(entry, devices) for entry in listed_gpus(env[first])]
    return [*devices]


def _pick(entry: str, devices: Sequence[_Device | None]) -> _Device | None:
    if entry.isdigit():
        return devices[int(entry)] if int(entry) < len(devices) else None
    uuid = entry.removeprefix("MIG-").partition("/")[0]  # An older MIG id names its GPU.
    return next((each for each in devices if each and each.uuid.startswith(uuid)), None)


def _node_of(device: _Device | None) -> int | None:
    text = _text(device.folder / "numa_node") if device else ""
    return int(text) if text.isdigit() else None
