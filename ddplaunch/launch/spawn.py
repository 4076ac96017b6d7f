"""This module provides spawn(), which runs a function on several ranks of this machine.

It goes through the ordinary launcher.
"""

import codecs
import inspect
import io
import linecache
import marshal
import os
import pickle
import selectors
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from types import CodeType
from typing import IO, Any, TypeVar

import cloudpickle

from ddplaunch.base.debug import debug
from ddplaunch.base.errors import LaunchError, UsageError
from ddplaunch.schedulers.torchrun import without_rank_variables

Result = TypeVar("Result")


def spawn(
    fn: Callable[..., Result],
    *args: object,
    nproc: int | None = None,
    devices: str | Sequence[int | str] | None = None,
) -> list[Result]:
    """Call `fn(rank, *args)` on `nproc` ranks with their group started, and return the results.

    `nproc` and `devices` are --nproc-per-node and --devices. A rank's failure raises RankError.
    """
    flags = [] if nproc is None else [f"--nproc-per-node={nproc}"]
    if devices is not None:
        listed = devices if isinstance(devices, str | int) else ",".join(map(str, devices))
        flags.append(f"--devices={listed}")
    # The file has no name, so that nothing is left if this process is killed.
    with tempfile.TemporaryFile() as exchange_file:
        exchange_file.write(_pack_call(fn, args))
        exchange_file.seek(0)
        if status := _launch(exchange_file, flags):
            raise LaunchError(f"spawn's launcher ended with status {status}. See its output above.")
        exchange_file.seek(0)
        answer = pickle.load(exchange_file)
    if isinstance(answer, Exception):
        raise answer
    return [pickle.loads(result) for result in answer]


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):  # cloudpickle 3.1.3 drops the file name from tracebacks.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _pack_call(fn: Callable[..., object], args: tuple[object, ...]) -> bytes:
    """Pickle the call, for rank/start/spawn_call.py to load in each rank."""
    name = getattr(fn, "__name__", "fn")
    try:
        inspect.signature(fn, follow_wrapped=False).bind(0, *args)
    except ValueError as error:  # A function written in C may not say what it takes.
        debug(f"cannot check the arguments of {name}: {error}")
    except TypeError as error:
        raise UsageError(
            f"spawn cannot call {name}(rank, *args): {error}. "
            "Pass a function that takes the rank first, then its other arguments one by one."
        ) from None
    try:
        _Pickler(call := io.BytesIO()).dump((fn, args))
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise UsageError(
            f"spawn cannot pass {name} or its arguments to the ranks: {error}. "
            "Create that object inside the function."
        ) from None
    # A notebook's cells are in no file, so tracebacks can quote them only from this cache.
    cells = {file: kept for file, kept in linecache.cache.copy().items() if kept[1:2] == (None,)}
    return pickle.dumps((sys.path, cells, call.getvalue()))


def _launch(exchange_file: IO[bytes], flags: Sequence[str]) -> int:
    streams = (sys.stdout, sys.__stdout__), (sys.stderr, sys.__stderr__)
    stdout, stderr = (None if now is original else subprocess.PIPE for now, original in streams)
    for stream, _ in streams:
        stream.flush()
    descriptor = exchange_file.fileno()
    launcher = subprocess.Popen(
        [sys.executable, "-m", "ddplaunch.launch.spawn_launcher", str(descriptor), *flags],
        env=without_rank_variables(os.environ),
        stdin=subprocess.PIPE,  # The launcher stops the ranks when this closes for any reason.
        stdout=stdout,
        stderr=stderr,
        pass_fds=[descriptor],
        start_new_session=True,  # It must outlive a kill of our process group, to clear up.
    )
    assert launcher.stdin
    try:
        return _follow(launcher)
    finally:
        launcher.stdin.close()
        _follow(launcher)
        for pipe in filter(None, (launcher.stdout, launcher.stderr)):
            pipe.close()


def _follow(launcher: "subprocess.Popen[bytes]") -> int:
    """Wait for the launcher, copying its output to any replaced streams, such as a notebook's."""
    decoder: Any = codecs.getincrementaldecoder("utf-8")
    with selectors.DefaultSelector() as selector:
        for pipe, stream in ((launcher.stdout, sys.stdout), (launcher.stderr, sys.stderr)):
            if pipe:
                selector.register(pipe, selectors.EVENT_READ, (stream, decoder("replace")))
        while selector.get_map():
            for key, _ in selector.select():
                stream, text = key.data
                if not (data := os.read(key.fd, 1 << 16)):
                    selector.unregister(key.fd)
                stream.write(text.decode(data, final=not data))
                stream.flush()
    return launcher.wait()
