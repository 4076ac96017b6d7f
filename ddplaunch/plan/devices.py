"""Decide how many ranks this process runs, on which GPUs and CPUs, and with how many threads.

A rank gets to know its GPU in such a way that LOCAL_RANK is that GPU's index.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ddplaunch.base.errors import LaunchError, UsageError
from ddplaunch.base.options import Placement
from ddplaunch.base.ranges import counted
from ddplaunch.detect.machine import Gpus, Machine
from ddplaunch.detect.topology import Topology
from ddplaunch.plan.cpu_binding import plan_bindings
from ddplaunch.plan.shape import Launch

# A process sees the whole node's GPUs ("none"), its own, or a pool that some tasks share.
Binding = Literal["none", "own", "pool"]


class RankDevice(NamedTuple):
    """One rank's GPU and CPUs. For a rank on the CPU, all fields but `cpus` are empty."""

    gpu: int | None = None  # the index that torch will know it by
    gpu_id: str | None = None  # equal for two ranks of a node exactly when they share a GPU
    narrowed: tuple[str, str] | None = None  # the variable and value that hide the others
    pool: int = 0  # if not 0, `gpu_id` names this many GPUs, of which the lead picks one
    cpus: tuple[int, ...] = ()  # the CPUs to bind the rank to


def binding(launch: Launch, gpus: Gpus) -> Binding:
    """Tell how this process is bound to GPUs, judging by those that are visible.

    The request is no guide, since --gpu-bind may undo an option such as --gpus-per-task.
    """
    visible, tasks = len(gpus.visible), launch.local_world_size or 1
    if launch.whole_node:
        return "none"
    if launch.given:  # torchrun --virtual-local-rank shows each rank one GPU.
        return "own" if visible == 1 and launch.local_rank in (None, 0) else "none"
    if gpus.allocated is None and not gpus.per_task:
        # A wrapper has chosen the GPU. Two tasks that got the same one are found later.
        return "own" if launch.task and gpus.variable and visible == 1 else "none"
    allocated = gpus.allocated or tasks * gpus.per_task
    if allocated < tasks:
        return "none"
    if visible <= (gpus.per_task or allocated // tasks):
        return "own"
    return "pool" if visible < allocated else "none"


def rank_device(
    indices: Sequence[int | None], local_rank: int, launch: Launch, placement: Placement, gpus: Gpus
) -> RankDevice:
    """Plan one rank's device. `indices` has each local rank's GPU, among the visible ones."""
    if (index := indices[local_rank]) is None:
        return RankDevice()
    bound = "none" if placement.devices and len(gpus.visible) > 1 else binding(launch, gpus)
    entry, variable = gpus.visible[index], gpus.variable or "CUDA_VISIBLE_DEVICES"
    if bound == "pool":  # Device cgroups number every set from 0, so the files tell them apart.
        return RankDevice(0, " ".join([*gpus.visible, *gpus.files]), pool=len(gpus.visible))
    renumbered = (
        bound == "own" and entry.isdigit() and (launch.given or gpus.allocated or gpus.per_task)
    )
    gpu_id = f"{entry} of task {local_rank}" if renumbered else entry
    if (len(gpus.visible) == 1 and not gpus.among_others) or launch.given:
        return RankDevice(index, gpu_id)
    # A script that calls init() may have started CUDA, after which the variable is not read.
    in_order = all(each in (None, n) for n, each in enumerate(indices))
    reorders = (placement.pack or (placement.devices and not in_order)) and not launch.in_rank
    distinct = None not in indices and len(set(indices)) == len(indices)
    # A process can use one MIG instance only.
    if placement.virtual_local_rank or entry.startswith("MIG-") or (reorders and not distinct):
        return RankDevice(0, gpu_id, (variable, entry))
    if reorders:
        listed = ",".join(gpus.visible[each or 0] for each in indices)
        return RankDevice(local_rank, gpu_id, (variable, listed))
    ours = (variable, ",".join(gpus.visible)) if gpus.among_others else None
    return RankDevice(index, gpu_id, ours)


class LocalRanks(NamedTuple):
    devices: tuple[RankDevice, ...]
    threads: int
    count_reason: str
    device_reason: str
    warning: str | None = None
    cpus_per_rank: float = 0


def plan_devices(
    launch: Launch, placement: Placement, machine: Machine, topology: Topology | None = None
) -> LocalRanks:
    gpus = _usable_gpus(launch, placement, machine)
    cpus = min(machine.cpus, machine.allocated_cpus or machine.cpus)
    if launch.whole_node:
        count, count_reason = _rank_count(launch, placement, gpus, cpus, machine.host)
        on_node, local_ranks = count, range(count)
    else:
        count_reason, local_rank = "this process is one rank", launch.local_rank or 0
        on_node = launch.local_world_size or local_rank + 1
        local_ranks = range(local_rank, local_rank + 1)
        _check_task_count(launch, placement, on_node)
        # A task's affinity mask may be its own share already, or the whole node's.
        cpus = min(machine.cpus * on_node, machine.allocated_cpus or machine.cpus)
    bound = binding(launch, machine.gpus)
    indices, device_reason = _devices(placement, machine, gpus, on_node, bound)
    size = placement.pack or len(indices)  # of a world on this node
    if size > len(indices):
        raise UsageError(
            f"{placement.sources['pack']}={size}, but {machine.host} has room for "
            f"{counted(on_node, 'rank')} ({count_reason}), and a task stays on one node. "
            "Lower it, or raise --nproc-per-node."
        )
    devices = tuple(
        rank_device(indices[n - n % size :][:size], n % size, launch, placement, machine.gpus)
        for n in local_ranks
    )
    on_gpus = sum(index is not None for index in indices)
    if placement.backend and needs_gpus(placement.backend) and on_gpus < on_node:
        raise LaunchError(
            f"{placement.sources['backend']}={placement.backend} needs a GPU for every rank, but "
            f"{machine.host} runs ranks on the CPU ({device_reason}). "
            "Ask for GPUs, or use --backend gloo."
        )
    warning = None
    if cpus < on_gpus:
        warning = (
            f"{machine.host} has {cpus} CPUs for {on_gpus} GPU ranks, which will starve them. "
            f"{launch.allocation.advice.more_cpus}."
        )
    elif placement.pack and on_node % size:
        warning = (
            f"--pack {size} leaves {on_node % size} of {on_node} ranks idle on {machine.host}."
        )
    threads = 1 if any(device.gpu is not None for device in devices) else max(1, cpus // on_node)
    if placement.numa_binding and not topology:
        warning = warning or "--numa-binding has no effect off Linux."
    elif placement.numa_binding and topology:
        candidates = [[] if each is None else range(devices[0].pool) or [each] for each in indices]
        if not launch.whole_node and machine.cpus < (machine.allocated_cpus or 0):
            # The scheduler has given this task CPUs of its own, which it need not share.
            candidates, local_ranks = [candidates[local_ranks[0]]], range(1)
        chosen, problem = plan_bindings(placement.numa_binding, topology, candidates)
        ours = [chosen[rank] for rank in local_ranks]
        devices = tuple(d._replace(cpus=own) for d, own in zip(devices, ours, strict=True))
        shares = [len(own) // chosen.count(own) for own in ours if own]
        threads = max(1, min([threads, *shares]))
        poor_choice = problem and f"--numa-binding on {machine.host}: {problem}."
        warning = " ".join(filter(None, (warning, poor_choice))) or None
    return LocalRanks(devices, threads, count_reason, device_reason, warning, cpus / on_node)


def needs_gpus(backend: str) -> bool:
    return "nccl" in backend.lower() and "cpu:" not in backend.lower()


def _usable_gpus(launch: Launch, placement: Placement, machine: Machine) -> int:
    """Count the GPUs to use. In a job that was given none, visible ones are someone else's."""
    gpus = machine.gpus
    insists = placement.device == "cuda" or placement.nproc_per_node == "gpu" or placement.devices
    allocated = gpus.variable or gpus.allocated or not launch.allocation.job_id
    return len(gpus.visible) if allocated or insists else 0


def _rank_count(
    launch: Launch, placement: Placement, gpus: int, cpus: int, host: str
) -> tuple[int, str]:
    asked = placement.nproc_per_node
    if placement.devices:
        return len(placement.devices), placement.sources["devices"]
    if asked == "gpu" and not gpus:
        raise LaunchError(f"--nproc-per-node gpu, but {host} has no GPU. Give a number instead.")
    if asked is not None:
        count = asked if isinstance(asked, int) else cpus if asked == "cpu" else gpus or cpus
        return count, f"{placement.sources['nproc_per_node']}={asked}"
    if launch.job_tasks:
        return launch.job_tasks, "the job's tasks on this node"
    return (gpus, "one for each GPU") if gpus else (1, "no GPU, and no count was asked for")


def _check_task_count(launch: Launch, placement: Placement, on_node: int) -> None:
    asked = placement.nproc_per_node
    if isinstance(asked, int) and asked not in (1, on_node) and launch.shape != "local":
        raise UsageError(
            f"{placement.sources['nproc_per_node']}={asked}, but this process is already one of "
            f"{on_node} ranks on its node ({launch.reason}). Drop it, or start one task a node."
        )
    if placement.devices and len(placement.devices) < on_node:
        raise UsageError(
            f"{placement.sources['devices']} names {len(placement.devices)} devices for {on_node} "
            "ranks on this node. Name one for each."
        )


def _devices(
    placement: Placement, machine: Machine, gpus: int, ranks: int, bound: Binding
) -> tuple[tuple[int | None, ...], str]:
    """Return a GPU index, or None, for each local rank, and the reason for the choice."""
    if placement.device == "cpu" or placement.nproc_per_node == "cpu":
        field = "device" if placement.device == "cpu" else "nproc_per_node"
        return (None,) * ranks, f"{placement.sources[field]}=cpu"
    if machine.gpus.problem and set(placement.devices or [0]) != {None}:
        raise LaunchError(
            f"{machine.host} sees no GPU: {machine.gpus.problem}. "
            "Make them visible, or use --device cpu."
        )
    if placement.devices:
        highest = max((index for index in placement.devices if index is not None), default=-1)
        if highest >= gpus:
            raise LaunchError(
                f"{placement.sources['devices']} names GPU {highest}, but {machine.host} has "
                f"{gpus} GPUs. Count them from 0, or add --device cpu."
            )
        return placement.devices, placement.sources["devices"]
    if not gpus and placement.device == "cuda":
        raise LaunchError(
            f"{placement.sources['device']}=cuda, but {machine.host} has no GPU. "
            "Ask for one, as with --gpus-per-node=1, or use --device cpu."
        )
    if not gpus:
        reason = "none allocated" if machine.gpus.visible else "no GPU is visible"
        return (None,) * ranks, reason
    if bound != "none":
        return (0,) * ranks, "each task is bound to its GPUs"
    if (together := min(placement.pack or ranks, ranks)) > gpus:
        raise LaunchError(
            f"{machine.host} would run {together} ranks on {gpus} GPUs. "
            f"Run {gpus} ranks a {'task' if placement.pack else 'node'}, "
            "place them with --devices (as in 0,0,1), or use --device cpu."
        )
    return tuple(n % gpus for n in range(ranks)), f"{gpus} GPUs are visible"
