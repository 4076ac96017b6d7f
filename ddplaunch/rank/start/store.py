"""The store's own process, which lets rank 0 finish first."""

import os
import signal
import socket

import torch.distributed as dist

from ddplaunch.base.processes import allow_many_files
from ddplaunch.rank.api.stores import host_store


def serve_store(descriptor: int, debug: bool) -> None:
    """Serve until killed. Signals stay blocked: a warning or TERM for the step is not for us."""
    dist.set_debug_level(dist.DebugLevel.INFO)  # at DETAIL it logs a line for every request
    allow_many_files()
    store = host_store(socket.socket(fileno=descriptor))
    if not debug:  # it logs a C++ trace for every rank that dies
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    while store:
        signal.pause()
