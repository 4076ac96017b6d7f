"""Host the store in a process of its own, so that rank 0 may finish first."""

import os
import signal
import socket

import torch.distributed as dist

from ddplaunch.base.processes import allow_many_files
from ddplaunch.rank.api.stores import host_store


def serve_store(descriptor: int, debug: bool) -> None:
    """Serve until killed. Signals stay blocked: a warning or TERM for the step is not for us."""
    dist.set_debug_level(dist.DebugLevel.INFO)  # At DETAIL it logs a line for every request.
    allow_many_files()
    store = host_store(socket.socket(fileno=descriptor))
    if not debug:  # The store logs a C++ trace for every rank that dies.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    while store:
        signal.pause()
