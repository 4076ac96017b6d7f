"""Find this rank's GPU, and make it the current one."""

import os
from collections.abc import Sequence

import torch

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError
from ddplaunch.detect.machine import VISIBILITY_VARIABLES
from ddplaunch.plan.rank_config import RankConfig


class CudaError(LaunchError):
    """The rank cannot use its GPU. A fresh process may succeed where a forked one failed."""


def find(config: RankConfig) -> torch.device:
    if config.gpu is None:
        return torch.device("cpu")
    if not torch.backends.cuda.is_built():
        raise _unusable(f"torch {torch.__version__} is built without CUDA")
    count = torch.cuda.device_count()
    visibility = [os.environ.get(name) for name in VISIBILITY_VARIABLES]
    # The script has hidden the other GPUs.
    if count == 1 and visibility != list(config.visibility):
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
    """Bind all threads to `cpus`, as a rank that no agent started may have several already."""
    for thread in os.listdir("/proc/self/task") if cpus else ():
        with ignoring(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)


def has_started() -> bool:
    return bool(torch.cuda.is_initialized())


def _unusable(why: str) -> CudaError:
    return CudaError(
        f"this rank was given a GPU on {os.uname().nodename}, but {why}. Install a build of torch "
        "that suits this node's driver, or run with --device cpu (DDPLAUNCH_DEVICE=cpu)."
    )
