"""Let the agent ask a DataLoader worker for its stack, with no signal to cut a call short."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable
from typing import Any

from ddplaunch import control, protocol, wire
from ddplaunch.rank import torch_private
from ddplaunch.stacks import main_thread_frames

_torch_loop: Any = None
_answering_in: int | None = None


def install() -> None:
    def use_ours(original: Callable[..., None]) -> Callable[..., None]:
        global _torch_loop
        _torch_loop = original
        return _worker_loop

    torch_private.wrap_worker_loop(use_ours)


def _worker_loop(*args: Any, **kwargs: Any) -> None:
    """Found by its name in a spawned worker, where nothing is replaced yet."""
    if _torch_loop is None:
        install()
    start_answering()
    _torch_loop(*args, **kwargs)


def start_answering() -> None:
    global _answering_in
    if _answering_in != os.getpid():
        _answering_in = os.getpid()
        threading.Thread(target=_answer, name="ddplaunch-watch", daemon=True).start()


def _answer() -> None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{control.worker_socket(os.getpid())}")
        listener.listen()
        while True:
            with listener.accept()[0] as visitor, contextlib.suppress(OSError):
                if control.own_users_pid(visitor) is not None and visitor.recv(1024):
                    visitor.sendall(wire.encode(protocol.RankStack(0, main_thread_frames())))
