"""Pickle a function's call for the ranks, and its results for the caller, in a private folder."""

import inspect
import io
import linecache
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle

from ddplaunch.base.debug import debug
from ddplaunch.base.errors import LaunchError, UsageError

RUNNER = "ddplaunch.rank.start.spawn_call"  # It takes the folder as its first argument.


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):  # cloudpickle 3.1.3 drops the file name from tracebacks.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pack(
    fn: Callable[..., object], args: Sequence[object], sweep: Sequence[Mapping[str, object]] = ()
) -> bytes:
    """Pickle `fn(rank, *args, **values)`, where `sweep` has the values of each task."""
    name = getattr(fn, "__name__", "fn")
    try:
        for keys in set(map(tuple, sweep)) or [()]:
            inspect.signature(fn, follow_wrapped=False).bind(0, *args, **dict.fromkeys(keys))
    except ValueError as error:  # A function written in C may not say what it takes.
        debug(f"cannot check the arguments of {name}: {error}")
    except TypeError as error:
        raise UsageError(
            f"cannot call {name}(rank, *args): {error}. "
            "Pass a function that takes the rank first, then its other arguments one by one."
        ) from None
    try:
        _Pickler(call := io.BytesIO()).dump((fn, args, sweep))
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise UsageError(
            f"cannot pass {name} or its arguments to the ranks: {error}. "
            "Create that object inside the function."
        ) from None
    # A notebook's cells are in no file, so tracebacks can quote them only from this cache.
    cells = {file: kept for file, kept in linecache.cache.copy().items() if kept[1:2] == (None,)}
    return pickle.dumps((sys.path, cells, call.getvalue()))


def write(folder: Path, name: str, data: bytes) -> None:
    with open(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)


def carry_out(folder: Path, task: str, rank: int, size: int) -> None:
    """Make the call in a rank, and leave its result."""
    write(folder, f"result-{task}-{rank}", pickle.dumps(None))  # It may leave by sys.exit(0).
    if rank == 0:
        write(folder, f"size-{task}", b"%d" % size)
    sys.path[:], cells, call = pickle.loads((folder / "call").read_bytes())
    linecache.cache.update(cells)
    function, arguments, sweep = pickle.loads(call)
    result = function(rank, *arguments, **(sweep[int(task)] if sweep else {}))
    try:
        packed = cloudpickle.dumps(result)
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise LaunchError(
            f"cannot bring back what the function returned: {error}. "
            "Return tensors, or other values that can be pickled."
        ) from None
    write(folder, f"result-{task}-{rank}", packed)


def results(folder: Path, task: str = "") -> list[bytes]:
    """Return each rank's pickled result."""
    os.listdir(folder)  # NFS remembers that a file was missing, until its folder is listed.
    ranks = range(int((folder / f"size-{task}").read_bytes()))
    return [(folder / f"result-{task}-{rank}").read_bytes() for rank in ranks]
