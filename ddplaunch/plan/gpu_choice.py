"""Decide how a rank gets to know its GPU, so that LOCAL_RANK is that GPU's index."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ddplaunch.base.options import Placement
from ddplaunch.detect.machine import Gpus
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
    reorders = bool(placement.devices) and not in_order and not launch.in_rank
    distinct = None not in indices and len(set(indices)) == len(indices)
    # A process can use one MIG instance only.
    if placement.virtual_local_rank or entry.startswith("MIG-") or (reorders and not distinct):
        return RankDevice(0, gpu_id, (variable, entry))
    if reorders:
        listed = ",".join(gpus.visible[each or 0] for each in indices)
        return RankDevice(local_rank, gpu_id, (variable, listed))
    ours = (variable, ",".join(gpus.visible)) if gpus.among_others else None
    return RankDevice(index, gpu_id, ours)
