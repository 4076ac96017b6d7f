"""Reach the private names of torch that we rely on. Each use still works if a name is gone.

`features_off` says what is lost then. The doctor prints it, and the tests require it to be empty.
"""

import functools
import re
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from ddplaunch.base.debug import ignoring

_uncounted: "weakref.WeakSet[Any]" = weakref.WeakSet()
# The modules that hold the names init_process_group and new_group.
_GROUP_MODULES = ("distributed", "distributed.distributed_c10d", "distributed.device_mesh")
_C10D = "distributed.distributed_c10d"
_WORKER_START = "utils.data.dataloader._MultiProcessingDataLoaderIter.__init__"
_WORKER_LOOP = "utils.data._utils.worker._worker_loop"
_WORKER_SIGNALS = "utils.data._utils.signal_handling._set_worker_signal_handlers"
_LOADER_NEXT = "utils.data.dataloader._BaseDataLoaderIter.__next__"
_CREATE_STORE = "distributed.rendezvous._create_c10d_store"


def _find(path: str) -> Any:
    """Return what `path` names below `torch`, or None. A module wins over its namesake."""
    owner, _, name = path.rpartition(".")
    module = sys.modules.get(f"torch.{path}")
    return module or getattr(_find(owner) if owner else sys.modules["torch"], name, None)


def _replace(path: str, wrap: Callable[[Any], Any]) -> None:
    """Replace one of torch's internals with `wrap(original)`."""
    if original := _find(path):
        owner, _, name = path.rpartition(".")
        setattr(_find(owner), name, wrap(original))


wrap_worker_start = functools.partial(_replace, _WORKER_START)
wrap_worker_loop = functools.partial(_replace, _WORKER_LOOP)
wrap_worker_signal_setup = functools.partial(_replace, _WORKER_SIGNALS)
wrap_loader_next = functools.partial(_replace, _LOADER_NEXT)
wrap_store_creation = functools.partial(_replace, _CREATE_STORE)


def replace_in_distributed(name: str, replacement: Callable[..., object]) -> None:
    for module_name in _GROUP_MODULES:
        _replace(f"{module_name}.{name}", lambda original: replacement)


def loader_state(iterator: Any) -> tuple[Any, Any, int]:
    """Return a DataLoader iterator's data set, its sampler, and its batches so far in this pass."""
    names = ("_dataset", "_index_sampler", "_num_yielded")
    dataset, sampler, count = (getattr(iterator, name, None) for name in names)
    return dataset, sampler, count or 0


def is_transformed(values: Iterable[Any]) -> bool:
    """Tell whether any of these is a tensor that has no values to read, as under vmap."""
    is_wrapped, torch = _find("_C._functorch.is_functorch_wrapped_tensor"), sys.modules["torch"]
    tensors = (each for each in values if isinstance(each, torch.Tensor))
    return any(each.is_meta or (is_wrapped and is_wrapped(each)) for each in tensors)


def default_store() -> Any:
    """Return the store behind the default process group, or None."""
    get = _find(f"{_C10D}._get_default_store")
    return get and get()


def default_store_port() -> int | None:
    """Return the port of the TCPStore behind the default process group, if that has one."""
    store = default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "port", None)


def had_group() -> bool:
    """Tell whether there has been a group. torch keeps the last one's backend after its end."""
    return _find(f"{_C10D}._backend") not in (None, "undefined")


def former_rank() -> int | None:
    """Return the rank in a group that has ended, which only torch's excepthook still knows."""
    for cell in getattr(sys.excepthook, "__closure__", None) or ():
        if isinstance(text := cell.cell_contents, str) and (
            found := re.match(r"\[rank(\d+)", text)
        ):
            return int(found[1])
    return None


def send_to_spawned_children(value: object) -> None:
    """Have multiprocessing pickle `value` for each child that it spawns, with its own settings."""
    process = sys.modules["multiprocessing"].current_process()
    getattr(process, "_config", {})["ddplaunch"] = value


def _groups() -> dict[Any, str]:
    return dict(_find(f"{_C10D}._world.pg_names") or {})


def gpu_backend(group: Any) -> Any:
    """Return the backend that serves a group's GPU tensors, or None."""
    with ignoring(AttributeError, RuntimeError):
        return group._get_backend(sys.modules["torch"].device("cuda"))
    return None


def calls_issued() -> dict[str, int]:
    """Count each group's collectives, and under Gloo its sends and receives too.

    This reads one integer for each group, which is safe from any thread. torch's flight recorder
    knows more, but a read of that can crash the rank.
    """
    counts = {name: calls_of(group) for group, name in _groups().items()}
    return {name: count for name, count in counts.items() if count is not None}


def calls_of(group: Any) -> int | None:
    if group not in _uncounted:
        with ignoring(AttributeError, RuntimeError):
            # In older releases, a group of several backends has no count of its own.
            counter = gpu_backend(group) if re.search("undefined|,", group.name()) else group
            return int(counter._get_sequence_number_for_group())
        _uncounted.add(group)
    return None


def nccl_has_failed() -> bool:
    """Tell whether NCCL's watchdog has found an error or a timeout in one of our groups."""
    backends = (gpu_backend(group) for group in _groups())
    return any(hasattr(each, "get_error") and each.get_error().value for each in backends)


def set_device_lazily(device: Any, is_still_wanted: Callable[[], bool]) -> None:
    """Make `device` current as soon as CUDA has started. Only its first use makes a context."""
    call_at_start, exchange = _find("cuda._lazy_call"), _find("cuda._maybe_exchange_device")

    def make_current() -> None:
        if is_still_wanted():
            # On a GPU that has a context already, `exchange` may do nothing.
            has_context = _find("_C._cuda_hasPrimaryContext")
            is_lazy = exchange and has_context and not has_context(device.index)
            (exchange if is_lazy else _find("cuda.set_device"))(device.index)

    if call_at_start:
        call_at_start(make_current)
    else:
        make_current()


def gpus_with_context() -> list[int]:
    cuda, has_context = _find("cuda"), _find("_C._cuda_hasPrimaryContext")
    if not (has_context and cuda.is_initialized()):
        return []
    return [index for index in range(cuda.device_count()) if has_context(index)]


def features_off(on_gpu: bool) -> list[str]:
    """List what does not work with this torch. Call it in a group that has run a collective."""
    rank = _find("distributed.get_rank")()
    works = {
        "stalls and slow ranks are not told by their collectives": sum(calls_issued().values()),
        "DataLoader workers give no stacks, and a warning signal may kill them": all(
            map(_find, (_WORKER_START, _WORKER_LOOP, _WORKER_SIGNALS))
        ),
        "--verify does not see the order of batches": _find(_LOADER_NEXT),
        "a script that meets at a port of its own may hang": _find(_CREATE_STORE),
        "send(), group() and checkpoints need a launcher's store": default_store(),
        "every rank may write a checkpoint that is saved after the group has ended": (
            had_group() and former_rank() == rank
        ),
    }
    if on_gpu:
        works |= {
            "a rank gets a context on its planned GPU, even if the script chooses another": (
                _find("cuda._lazy_call") and _find("cuda._maybe_exchange_device")
            ),
            "a broken GPU is named from the plan, not from the rank": gpus_with_context(),
            "NCCL's errors are noticed only when it aborts the rank": gpu_backend(
                _find("distributed.group.WORLD")
            ),
        }
    return [loss for loss, is_there in works.items() if not is_there]
