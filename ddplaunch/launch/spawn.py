"""This module provides spawn(), which runs a function on several ranks of this machine.

It goes through the ordinary launcher.
"""

import codecs
import os
import pickle
import selectors
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import IO, Any, TypeVar

from ddplaunch.base import calls
from ddplaunch.base.errors import LaunchError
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
        exchange_file.write(calls.pack(fn, args))
        exchange_file.seek(0)
        if status := _launch(exchange_file, flags):
            raise LaunchError(f"spawn's launcher ended with status {status}. See its output above.")
        exchange_file.seek(0)
        answer = pickle.load(exchange_file)
    if isinstance(answer, Exception):
        raise answer
    return [pickle.loads(result) for result in answer]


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
