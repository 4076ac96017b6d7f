"""Reach the private names of torch that we rely on. Each use still works if a name is gone."""

import re
import sys
from collections.abc import Callable
from typing import Any

from ddplaunch.base.debug import debug

_uncounted: set[str] = set()
# The modules that hold the names init_process_group and new_group.
_GROUP_MODULES = ("distributed", "distributed.distributed_c10d", "distributed.device_mesh")


def replace_in_distributed(name: str, replacement: Callable[..., object]) -> None:
    for module_name in _GROUP_MODULES:
        module = sys.modules.get(f"torch.{module_name}")
        if hasattr(module, name):
            setattr(module, name, replacement)


def _replace(module_name: str, name: str, wrap: Callable[[Any], Any]) -> None:
    """Replace one of torch's internals with `wrap(original)`."""
    owner: Any = sys.modules.get(module_name)
    *path, last = name.split(".")
    for part in path:
        owner = getattr(owner, part, None)
    if hasattr(owner, last):
        setattr(owner, last, wrap(getattr(owner, last)))


def wrap_worker_start(wrap: Callable[[Any], Any]) -> None:
    _replace("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter.__init__", wrap)


def wrap_worker_loop(wrap: Callable[[Any], Any]) -> None:
    _replace("torch.utils.data._utils.worker", "_worker_loop", wrap)


def wrap_worker_signal_setup(wrap: Callable[[Any], Any]) -> None:
    _replace("torch.utils.data._utils.signal_handling", "_set_worker_signal_handlers", wrap)


def default_store() -> Any:
    """Return the store behind the default process group, or None."""
    get = getattr(sys.modules["torch.distributed.distributed_c10d"], "_get_default_store", None)
    return get and get()


def had_group() -> bool:
    """Tell whether there has been a group. torch keeps the last one's backend after its end."""
    c10d = sys.modules["torch.distributed.distributed_c10d"]
    return bool(getattr(c10d, "_backend", "undefined") != "undefined")


def former_rank() -> int | None:
    """Return the rank in a group that has ended, which only torch's excepthook still knows."""
    for cell in getattr(sys.excepthook, "__closure__", None) or ():
        if isinstance(text := cell.cell_contents, str) and (
            found := re.match(r"\[rank(\d+)", text)
        ):
            return int(found[1])
    return None


def wrap_store_creation(wrap: Callable[[Any], Any]) -> None:
    _replace("torch.distributed.rendezvous", "_create_c10d_store", wrap)


def send_to_spawned_children(value: object) -> None:
    """Have multiprocessing pickle `value` for each child that it spawns, with its own settings."""
    process = sys.modules["multiprocessing"].current_process()
    getattr(process, "_config", {})["ddplaunch"] = value


def calls_issued() -> dict[str, int]:
    """Count each group's collectives, and under Gloo its sends and receives too.

    This reads one integer for each group, which is safe from any thread. torch's flight recorder
    knows more, but a read of that can crash the rank.
    """
    c10d = sys.modules["torch.distributed.distributed_c10d"]
    calls: dict[str, int] = {}
    for group, name in dict(getattr(getattr(c10d, "_world", None), "pg_names", {})).items():
        if name not in _uncounted:
            try:
                calls[name] = group._get_sequence_number_for_group()
            except (AttributeError, RuntimeError) as error:
                debug(f"group {name} does not count its collectives: {error}")
                _uncounted.add(name)
    return calls
