"""Our wrappers around init_process_group and barrier, and our hook in a group of NCCL."""

import ctypes
import functools
import inspect
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ddplaunch.rank.hooks import excepthook, torch_private

_torch_init = dist.init_process_group
_HOOK_ID = 0x646470  # far from any that a script would choose


def wrap_init(instead: Callable[[dict[str, Any]], None]) -> None:
    """Have the script's calls of init_process_group go to `instead`, with the arguments by name."""
    signature = inspect.signature(_torch_init)

    @functools.wraps(_torch_init)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        instead(signature.bind(*args, **kwargs).arguments)

    torch_private.replace_in_distributed("init_process_group", init_process_group)


def torch_init(arguments: dict[str, Any]) -> None:
    """Call torch's own function. It wraps the excepthook, to put the rank before each line."""
    only_prints = excepthook.only_prints()
    _torch_init(**arguments)
    if only_prints:
        excepthook.PRINTING_HOOKS.append(sys.excepthook)


def spare_in_forks(is_ours: Callable[[], bool]) -> None:
    """Never destroy our group in a forked child, whose exit would wait for threads it lacks."""

    def keep() -> None:
        if is_ours():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(dist.group.WORLD))

    os.register_at_fork(after_in_child=keep)


def bound_device() -> torch.device | None:
    """Return the GPU that the world's group is bound to, by `device_id=` or by torch itself."""
    device = dist.group.WORLD.bound_device_id if dist.group.WORLD else None
    return device if device and device.type == "cuda" else None


def _can_connect_late() -> bool:
    return hasattr(dist.ProcessGroupNCCL.Options, "lazy_init")


def connect_late(device: torch.device) -> dict[str, Any]:
    """Return the arguments for a group of NCCL on `device` that connects at its first use.

    Until then the script may set NCCL's variables, or choose another GPU. Older releases of torch
    always connect so late, while newer ones connect at once, on the GPU that LOCAL_RANK names.
    """
    arguments: dict[str, Any] = {}
    if _can_connect_late():
        arguments["pg_options"] = dist.ProcessGroupNCCL.Options()
        arguments["pg_options"].lazy_init = True
    if os.environ.get("LOCAL_RANK") != str(device.index):
        arguments["device_id"] = device
    return arguments


def bind_at_first_use(group: Any) -> None:
    """Move a group that has yet to connect to the GPU on which the script first uses it."""
    unconnected: list[Any] = [weakref.ref(group)]

    def bind(call: Any) -> None:
        if not unconnected:  # The hook cannot remove itself, as torch is going through its hooks.
            return
        group = unconnected.pop()()
        on_gpu = [t for t in (*call.input_tensors, *call.output_tensors) if t.is_cuda]
        device = on_gpu[0].device if on_gpu else torch.device("cuda", torch.cuda.current_device())
        if device != group.bound_device_id and (backend := torch_private.gpu_backend(group)):
            group.bound_device_id = backend.bound_device_id = device

    if group.bound_device_id and _can_connect_late():
        group.register_pre_hook(_HOOK_ID, bind)


@functools.cache
def give_barrier_a_device() -> None:
    """Otherwise a barrier that is an unbound group's first call takes its GPU from the rank."""
    barrier = dist.barrier
    signature = inspect.signature(barrier)

    @functools.wraps(barrier)
    def on_current_device(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        group = given.get("group") or dist.group.WORLD
        is_unbound = isinstance(group, dist.ProcessGroup) and not group.bound_device_id
        is_nccl = is_unbound and dist.get_backend(group) == "nccl"
        if is_nccl and not given.get("device_ids") and not torch_private.calls_of(group):
            given["device_ids"] = [torch.cuda.current_device()]
            torch.cuda.set_device(*given["device_ids"])  # It may have been current only lazily.
        return barrier(**given)

    torch_private.replace_in_distributed("barrier", on_current_device)
