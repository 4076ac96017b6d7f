"""Run DataLoader's workers so that they show their stacks and, if shielded, outlive signals.

Slurm signals a whole step. torch gives each worker a TERM handler that kills it, and the rank
then fails before it can save.
"""

import atexit
import functools
import multiprocessing
import os
import signal
import socket
from collections.abc import Callable
from typing import Any

from ddplaunch.base import wire
from ddplaunch.base.debug import ignoring
from ddplaunch.base.processes import WARNING_SIGNALS, send_signal
from ddplaunch.base.threads import in_hidden_thread, without_collection
from ddplaunch.comms import control, protocol, stacks
from ddplaunch.rank.hooks import torch_private

_SURVIVED = (signal.SIGTERM, *WARNING_SIGNALS)
_DISMISS = signal.SIGURG  # in TERM's place at exit; other children ignore it by default
_BLOCKED = (*_SURVIVED, _DISMISS)
_torch_loop: Any = None


def install(watched: bool = False, shielded: bool = False) -> None:
    """Have workers run our loop around torch's. What an earlier call has turned on stays on."""

    def use_ours(current: Callable[..., None]) -> Callable[..., None]:
        global _torch_loop
        _torch_loop = _torch_loop or current
        before = getattr(current, "args", (False, False))
        return functools.partial(_worker_loop, watched or before[0], shielded or before[1])

    torch_private.wrap_worker_loop(use_ours)


@functools.cache
def shield() -> None:
    install(shielded=True)
    torch_private.wrap_worker_start(_start_with_signals_blocked)
    atexit.register(_dismiss)


def _start_with_signals_blocked(original: Callable[..., None]) -> Callable[..., None]:
    """Block our signals while workers start, since a spawned one has no handlers at first."""

    @functools.wraps(original)
    def start(*args: Any, **kwargs: Any) -> None:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
        try:
            original(*args, **kwargs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    return start


def _worker_loop(watched: bool, shielded: bool, *args: Any, **kwargs: Any) -> None:
    """Run a worker. A spawned one finds this function by name, with nothing replaced yet."""
    install()
    if shielded:
        torch_private.wrap_worker_signal_setup(_then_survive)
    if watched:
        in_hidden_thread(_answer_with_stacks)
    _torch_loop(*args, **kwargs)


def _answer_with_stacks() -> None:
    """Give the agent this worker's stack when it asks, with no signal to cut a call short."""
    with ignoring(Exception), socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{control.worker_socket(os.getpid())}")
        listener.listen()
        while True:
            with listener.accept()[0] as visitor, ignoring(OSError):
                if control.own_users_pid(visitor) is not None and visitor.recv(1024):
                    without_collection(_send_stack, visitor)


def _send_stack(visitor: socket.socket) -> None:
    frames = stacks.as_frames(stacks.main_thread_steps())
    visitor.sendall(wire.encode(protocol.RankStack(0, frames)), socket.MSG_NOSIGNAL)


def _then_survive(torch_setup: Callable[[], None]) -> Callable[[], None]:
    def setup() -> None:
        torch_setup()
        for number in _SURVIVED:
            signal.signal(number, lambda *_: None)
        signal.signal(_DISMISS, lambda *_: os._exit(0))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _BLOCKED)

    return setup


def _dismiss() -> None:
    """End the workers that are left. multiprocessing would send TERM, and wait for ever."""
    for child in multiprocessing.active_children():
        if child.daemon and child.pid:
            send_signal(child.pid, _DISMISS)
