"""Every private name of torch that we rely on. Each use still works when the name is gone."""

import contextlib
import json
import os
import re
import sys
import weakref
from collections.abc import Callable
from typing import Any

_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
_GLOO_DUMP, _NCCL_DUMP = "_dump_fr_trace_json", "_dump_nccl_trace_json"
# The modules that hold the names init_process_group and new_group.
_GROUP_MODULES = ("distributed", "distributed.distributed_c10d", "distributed.device_mesh")


def replace_in_distributed(name: str, replacement: Callable[..., object]) -> None:
    for module_name in _GROUP_MODULES:
        module = sys.modules.get(f"torch.{module_name}")
        if hasattr(module, name):
            setattr(module, name, replacement)


def group_functions() -> list[object]:
    """Those that a rank may replace."""
    distributed = sys.modules["torch.distributed"]
    names = ("init_process_group", "new_group", "barrier")
    return [getattr(distributed, name, None) for name in names]


def holder_of_world() -> type:
    """Every question about the default group goes through this class's property WORLD."""
    return type(sys.modules["torch.distributed"].GroupMember)


def _replace_in_loader(module_name: str, name: str, wrap: Callable[[Any], Any]) -> None:
    """Replace one of DataLoader's internals with `wrap(original)`."""
    owner: Any = sys.modules.get(f"torch.utils.data.{module_name}")
    *path, last = name.split(".")
    for part in path:
        owner = getattr(owner, part, None)
    if hasattr(owner, last):
        setattr(owner, last, wrap(getattr(owner, last)))


def wrap_worker_start(wrap: Callable[[Any], Any]) -> None:
    _replace_in_loader("dataloader", "_MultiProcessingDataLoaderIter.__init__", wrap)


def wrap_worker_loop(wrap: Callable[[Any], Any]) -> None:
    _replace_in_loader("_utils.worker", "_worker_loop", wrap)


def wrap_worker_signal_setup(wrap: Callable[[Any], Any]) -> None:
    _replace_in_loader("_utils.signal_handling", "_set_worker_signal_handlers", wrap)


def default_store() -> Any:
    """The store behind the default process group, or None."""
    get = getattr(sys.modules["torch.distributed.distributed_c10d"], "_get_default_store", None)
    return get and get()


def had_group() -> bool:
    """torch keeps the last group's backend after its end."""
    c10d = sys.modules["torch.distributed.distributed_c10d"]
    return bool(getattr(c10d, "_backend", "undefined") != "undefined")


def former_rank() -> int | None:
    """The rank in a group that has ended, which only torch's excepthook still knows."""
    for cell in getattr(sys.excepthook, "__closure__", None) or ():
        if isinstance(text := cell.cell_contents, str) and (
            found := re.match(r"\[rank(\d+)", text)
        ):
            return int(found[1])
    return None


def host_other_stores(our_port: int) -> None:
    """torch takes every port for its launcher's, and would wait for ever at a script's own."""
    module: Any = sys.modules.get("torch.distributed.rendezvous")
    if not (create := getattr(module, "_create_c10d_store", None)):
        return

    def create_store(hostname: str, port: int, *args: Any, **kwargs: Any) -> Any:
        before = os.environ.get(_AGENT_STORE, "False")
        os.environ[_AGENT_STORE] = str(int(port) == our_port)
        try:
            return create(hostname, port, *args, **kwargs)
        finally:
            os.environ[_AGENT_STORE] = before

    module._create_c10d_store = create_store


def calls_issued() -> dict[object, int]:
    """Of collectives, and under Gloo of sends and receives too, by group."""
    c10d = sys.modules["torch.distributed.distributed_c10d"]
    calls: dict[object, int] = {}
    for group in list(getattr(getattr(c10d, "_world", None), "pg_map", ())):
        with contextlib.suppress(AttributeError, RuntimeError):  # not every backend counts
            calls[weakref.ref(group)] = group._get_sequence_number_for_group()
    return calls


def collective_counts() -> dict[str, tuple[int, int]]:
    """The last issued and the last finished, by group. Gloo has them from 2.8, NCCL from 2.5."""
    native, counts = sys.modules["torch"]._C._distributed_c10d, {}
    for name in (_GLOO_DUMP, _NCCL_DUMP):
        with contextlib.suppress(AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            for group, status in json.loads(getattr(native, name)(False, True))[
                "pg_status"
            ].items():
                issued, done = (status[f"last_{w}_collective"] for w in ("enqueued", "completed"))
                counts[f"{name}/{group}"] = int(issued), int(done)
    return counts


def has_unfinished_collective() -> bool:
    """Gloo's count steps back when its threads finish out of order, so its entries must agree."""
    behind = [name for name, (issued, done) in collective_counts().items() if issued > done]
    if behind and all(name.startswith(_GLOO_DUMP) for name in behind):
        with contextlib.suppress(LookupError, RuntimeError, ValueError):
            dump = getattr(sys.modules["torch"]._C._distributed_c10d, _GLOO_DUMP)(True, True)
            return not all(entry["retired"] for entry in json.loads(dump).get("entries", ()))
    return bool(behind)
