"""Our wrappers around init_process_group and barrier."""

import ctypes
import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ddplaunch.rank.hooks import excepthook, torch_private

_torch_init = dist.init_process_group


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


@functools.cache
def give_barrier_a_device() -> None:
    """Otherwise NCCL's takes the global rank modulo the number of GPUs, whatever device is set."""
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
