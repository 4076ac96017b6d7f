"""Find this rank's GPU, and make it the current one where the script has chosen none."""

import contextlib
import functools
import os
import re
import threading
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError
from ddplaunch.comms.protocol import GpuUse
from ddplaunch.detect.machine import VISIBILITY_VARIABLES, driver_has_started, gpu_name
from ddplaunch.detect.torch_facts import GPU_FAULT
from ddplaunch.plan.rank_config import RankConfig
from ddplaunch.rank.hooks import torch_private

_OTHER_BUILD = (
    "Install a build of torch that suits this node's driver, or run with --device cpu "
    "(DDPLAUNCH_DEVICE=cpu)."
)
_OTHER_NODE = "Check that node with nvidia-smi, and leave it out."


class DeviceChoice:
    """This rank's device. It is the script's own choice if there is one, and else the plan's."""

    def __init__(self, config: RankConfig) -> None:
        self._config = config
        self._is_settled = False  # the current GPU has been chosen, by the script or by us

    @functools.cached_property
    def device(self) -> torch.device:
        return _planned(self._config)

    def check(self) -> None:
        """Raise if the planned GPU is missing, where torch might take a neighbour's."""
        _planned(self._config)

    def in_use(self) -> torch.device:
        """Return `device`, or the GPU that the script has made current since."""
        is_main = threading.current_thread() is threading.main_thread()
        is_known = self._config.gpu is not None and is_main and has_started()
        if is_known and (self._is_settled or _current_index()):
            return torch.device("cuda", _current_index())
        return self.device

    @contextlib.contextmanager
    def compared(self, store: Any, key: str) -> Iterator[None]:
        """Compare current GPUs with the node's other ranks, whom the block must wait for.

        A rank on GPU 0 may have chosen that, or nothing. It has chosen if the ranks differ.
        """
        if self._config.gpu is None:
            yield
            return
        has_hidden = _visibility() != list(self._config.visibility)
        store.append(key, f"{_current_index()} of {_visibility() if has_hidden else 'all'}\n")
        yield
        if not self._is_settled and len(set(store.get(key).splitlines())) > 1:
            self.device, self._is_settled = torch.device("cuda", _current_index()), True

    def fix(self, bound: torch.device | None = None) -> None:
        """Make the device current now. `bound` is that of a group which the script has started."""
        self.device, self._is_settled = bound or self.in_use(), True
        select(self.device)

    def offer(self, bound: torch.device | None = None) -> None:
        """Make the device current with no context, unless the script has chosen or goes on to."""
        if self._config.gpu is None or self._is_settled or _current_index():
            return
        if bound:  # The group has made a context there.
            self.fix(bound)
            return
        visibility, is_read, self._is_settled = _visibility(), driver_has_started(), True
        torch_private.set_device_lazily(self.device, lambda: is_read or _visibility() == visibility)


def _visibility() -> list[str | None]:
    return [os.environ.get(name) for name in VISIBILITY_VARIABLES]


def _planned(config: RankConfig) -> torch.device:
    """Return the device of the plan. This starts neither CUDA nor its driver."""
    if config.gpu is None:
        return torch.device("cpu")
    if not torch.backends.cuda.is_built():
        raise _unusable(f"torch {torch.__version__} is built without CUDA", _OTHER_BUILD)
    device = torch.device("cuda", config.gpu)
    if _is_missing(config):
        select(device, advice=_OTHER_NODE)  # This fails, with CUDA's own words.
    # If the GPU is out of sight by now, the script has hidden it.
    return device if config.gpu < torch.cuda.device_count() else torch.device("cuda", 0)


def _is_missing(config: RankConfig) -> bool:
    if config.gpu is None or _visibility() != list(config.visibility):
        return False
    return bool(torch.backends.cuda.is_built() and config.gpu >= torch.cuda.device_count())


def _current_index() -> int:
    """Return this thread's current GPU, without starting CUDA."""
    return int(torch.cuda.current_device()) if has_started() else 0


def select(device: torch.device, advice: str = _OTHER_BUILD) -> None:
    """Make the device current now, which gives this process a context on it."""
    if device.type == "cuda":
        try:
            torch.cuda.set_device(device)
        except RuntimeError as error:
            why = str(error).partition("\n")[0].rstrip(".")
            raise _unusable(why, _OTHER_NODE if re.search(GPU_FAULT, why) else advice) from error


def describe_use(config: RankConfig, error: BaseException | None = None) -> GpuUse:
    """Name the GPUs that this rank works on, or the one that it failed to select with `error`."""
    indices = torch_private.gpus_with_context()
    if error is None:
        return GpuUse([gpu_name(os.environ, index) for index in indices])
    if len(indices) > 1 and _current_index() in indices:
        indices = [_current_index()]
    for frame, _ in traceback.walk_tb((error.__cause__ or error).__traceback__):
        if frame.f_code is torch.cuda.set_device.__code__:
            indices = [asked for asked in [frame.f_locals["device"]] if isinstance(asked, int)]
    count = torch.cuda.device_count() if _is_missing(config) else None
    return GpuUse([gpu_name(os.environ, index) for index in indices], count)


def bind_to_cpus(cpus: Sequence[int]) -> None:
    """Bind all threads to `cpus`, as a rank that no agent started may have several already."""
    for thread in os.listdir("/proc/self/task") if cpus else ():
        with ignoring(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)


def has_started() -> bool:
    return bool(torch.cuda.is_initialized())


def _unusable(why: str, advice: str) -> LaunchError:
    return LaunchError(f"this rank cannot use its GPU on {os.uname().nodename}: {why}. {advice}")
