"""Import torch once, then fork the store and the ranks on the agent's orders.

It never touches CUDA, runs a tensor operation or holds a store: each would break its children.
"""

import atexit
import contextlib
import gc
import json
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from ddplaunch import processes
from ddplaunch.detect.entry import Entry
from ddplaunch.worker.quick_exit import QuickExit
from ddplaunch.worker.run_script import Order

_HANDLED = (*processes.RELAYED_SIGNALS, signal.SIGCHLD)
_SAME_SIGNAL_S = 0.9


def serve(descriptor: int, import_torch: bool, first_path: str) -> Order:
    """Returns only in a forked rank."""
    preloader = _Preloader(socket.socket(fileno=descriptor), first_path)
    if import_torch:
        preloader.preload(["torch"])
    return preloader.serve()


class _Preloader:
    def __init__(self, channel: socket.socket, first_path: str) -> None:
        self._channel, self._first_path = channel, first_path
        self._env = dict(os.environ)
        self._children: dict[int, int] = {}  # pid -> rank
        self._seen_at: dict[int, float] = {}
        self._can_fork = True
        self._wakeup = os.pipe()
        os.set_blocking(self._wakeup[1], False)
        signal.set_wakeup_fd(self._wakeup[1], warn_on_full_buffer=False)
        for number in _HANDLED:
            signal.signal(number, self._note_signal)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        processes.adopt_orphans()
        self._quick_exit = QuickExit()
        atexit.register(self._quick_exit.finish)
        gc.disable()  # imports make next to no garbage, and looking for it is slow

    def _note_signal(self, number: int, _: object) -> None:
        self._seen_at[number] = time.monotonic()

    def preload(self, modules: Sequence[str]) -> None:
        """With the script's folder first on the path, so that files win as under python."""
        sys.path.insert(0, self._first_path)
        try:
            for module in (*modules, "ddplaunch.rank.world") if modules else ():
                import_module(module)
        except Exception:
            self._can_fork = False  # spawned ranks meet the same error, and report it
        finally:
            sys.path.remove(self._first_path)

    def serve(self) -> Order:
        while True:
            ready = select.select([self._channel.fileno(), self._wakeup[0]], [], [])[0]
            if self._wakeup[0] in ready:
                os.read(self._wakeup[0], 4096)
                self._reap()
            if self._channel.fileno() not in ready:
                continue
            order, descriptors = self._receive()
            if order["kind"] == "preload":
                self.preload(order["modules"])
                self._answer("ready", 0, 0)
                self._quick_exit.note_preloaded()
            elif order["kind"] == "signal":
                self._relay(order["number"])
            elif self._fork(order.get("rank", processes.STORE), descriptors):
                if order["kind"] == "store":
                    self._become_store(descriptors[0], order["debug"])
                return self._become_rank(order, descriptors)

    def _receive(self) -> tuple[dict[str, Any], list[int]]:
        with contextlib.suppress(OSError, ValueError):
            header, descriptors, _, _ = socket.recv_fds(self._channel, processes.HEADER_BYTES, 4)
            size, body = int.from_bytes(header, "big"), b""
            while len(body) < size and (part := self._channel.recv(size - len(body))):
                body += part
            return json.loads(body), descriptors
        # The agent is dead, and nobody else would end its processes.
        processes.end_descendants(os.getpid())
        os._exit(1)

    def _answer(self, kind: str, rank: int, value: int) -> None:
        with contextlib.suppress(OSError):
            self._channel.sendall(json.dumps([kind, rank, value]).encode() + b"\n")

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = child
                if (rank := self._children.pop(pid, None)) is not None:
                    value = pid if rank == processes.STORE else os.waitstatus_to_exitcode(status)
                    self._answer("exited", rank, value)

    def _relay(self, number: int) -> None:
        if time.monotonic() - self._seen_at.get(number, -_SAME_SIGNAL_S) < _SAME_SIGNAL_S:
            return  # it came to every process here, the ranks too
        for pid, rank in self._children.items():
            if rank != processes.STORE:
                with contextlib.suppress(ProcessLookupError):
                    # A warning is for the script, and would kill children that do not expect it.
                    (os.kill if number in processes.WARNING_SIGNALS else os.killpg)(pid, number)

    def _fork(self, rank: int, descriptors: Sequence[int]) -> bool:
        """True in the child, whose signals stay blocked until it has handlers of its own."""
        gc.freeze()  # else each child's collector would touch, and so copy, every object
        signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
        pid = os.fork()
        with contextlib.suppress(OSError):  # both do it, since either may run first
            os.setpgid(pid, pid)
        if pid == 0:
            processes.die_with_parent()
            signal.set_wakeup_fd(-1)
            self._channel.close()
            for descriptor in self._wakeup:
                os.close(descriptor)
            return True
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        for descriptor in descriptors:
            os.close(descriptor)
        self._children[pid] = rank
        self._seen_at.clear()  # this child has not seen them
        self._answer("started", rank, pid)
        return False

    def _become_store(self, listener: int, debug: bool) -> None:
        try:
            from ddplaunch.worker.store import serve_store

            serve_store(listener, debug)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)

    def _become_rank(self, fields: dict[str, Any], descriptors: Sequence[int]) -> Order:
        for stream, descriptor in enumerate(descriptors[:2], start=1):
            os.dup2(descriptor, stream)
            os.close(descriptor)
        for number in _HANDLED:
            ignored = number in processes.WARNING_SIGNALS
            signal.signal(number, signal.SIG_IGN if ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        entry, pipes = Entry(*fields["entry"]), descriptors[2:]
        order = Order(entry, fields["group"], fields["expected"], pipes)
        if fields["method"] == "spawn" or not self._can_fork:
            order.spawn(self._env | fields["variables"])
        os.environ.update(fields["variables"])
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.modules["torch"].default_generator.seed()
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        gc.enable()
        return order._replace(torch_first=True, forked=True)
