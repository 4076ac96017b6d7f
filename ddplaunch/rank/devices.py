"""Find this rank's GPU, and make it the current one."""

import contextlib
import functools
import inspect
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ddplaunch.detect.machine import VISIBILITY_VARIABLES
from ddplaunch.errors import LaunchError
from ddplaunch.plan.rank_config import RankConfig
from ddplaunch.rank import torch_private


class CudaError(LaunchError):
    """A fresh process may succeed where a forked one met this."""


def check(config: RankConfig) -> None:
    """As far as it can be told without starting CUDA, which the script may yet configure."""
    if config.gpu is not None and not torch.backends.cuda.is_built():
        raise _unusable(f"torch {torch.__version__} is built without CUDA")


def find(config: RankConfig) -> torch.device:
    if config.gpu is None:
        return torch.device("cpu")
    check(config)
    count = torch.cuda.device_count()
    visibility = [os.environ.get(name) for name in VISIBILITY_VARIABLES]
    if count == 1 and visibility != list(config.visibility):  # the script has hidden the others
        return torch.device("cuda", 0)
    if config.gpu >= count:
        raise _unusable(f"torch sees {count} GPUs")
    return torch.device("cuda", config.gpu)


def select(device: torch.device) -> None:
    if device.type == "cuda":
        try:
            torch.cuda.set_device(device)
        except RuntimeError as error:
            raise _unusable(str(error).partition("\n")[0].rstrip(".")) from None


def bind_to_cpus(cpus: Sequence[int]) -> None:
    """For a rank that no agent has started, and which may have threads already."""
    for thread in os.listdir("/proc/self/task") if cpus else ():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)


def has_started() -> bool:
    return bool(torch.cuda.is_initialized())


@functools.cache
def give_barrier_a_device() -> None:
    """Else NCCL's takes the global rank modulo the number of GPUs, whatever device is set."""
    barrier = dist.barrier
    signature = inspect.signature(barrier)

    @functools.wraps(barrier)
    def on_our_device(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        group = given.get("group")
        is_member = dist.is_initialized() and group != dist.GroupMember.NON_GROUP_MEMBER
        if is_member and not given.get("device_ids") and dist.get_backend(group) == "nccl":
            given["device_ids"] = [torch.cuda.current_device()]
        return barrier(**given)

    torch_private.replace_in_distributed("barrier", on_our_device)


def _unusable(why: str) -> CudaError:
    return CudaError(
        f"this rank was given a GPU on {os.uname().nodename}, but {why}. Install a build of torch "
        "that suits this node's driver, or run with --device cpu (DDPLAUNCH_DEVICE=cpu)."
    )
