"""Import torch and the script's packages once, then fork the store and the ranks on order.

It never touches CUDA, runs a tensor operation or holds a store: each would break its children.
"""

import contextlib
import gc
import math
import os
import select
import signal
import socket
import sys
from collections.abc import Sequence
from importlib import import_module
from time import monotonic  # by name, so that a signal is not taken for an import's habit
from typing import TYPE_CHECKING

from ddplaunch import preloading, processes, wire
from ddplaunch.worker.library_pages import release_library_pages
from ddplaunch.worker.loaded import cuda_has_started, is_loaded
from ddplaunch.worker.order import Order
from ddplaunch.worker.quick_exit import QuickExit

if TYPE_CHECKING:
    from ddplaunch.worker.trials import Trials

_HANDLED = (*processes.handled_signals(), signal.SIGCHLD)
_OUR_MODULES = ("ddplaunch.rank.progress", "ddplaunch.rank.loader_workers")
_WITNESS_S = 10  # a signal that reached us stands for the next relay of it, within this time


def serve(descriptor: int, import_torch: bool, first_path: str, quick_exit: QuickExit) -> Order:
    """Returns only in a forked rank."""
    preloader = _Preloader(socket.socket(fileno=descriptor), first_path, quick_exit)
    if import_torch:
        preloader.import_trusted(["torch"])
    return preloader.serve()


def _renew_multiprocessing() -> None:
    """It was imported before the fork, and takes this process for the one that imported it."""
    for name in ("multiprocessing", "multiprocess"):  # datasets uses the second, a copy
        if multiprocessing := sys.modules.get(name):
            multiprocessing.current_process().authkey = os.urandom(32)


class _Preloader:
    def __init__(self, channel: socket.socket, first_path: str, quick_exit: QuickExit) -> None:
        self._channel, self._first_path = channel, first_path
        self._env = dict(os.environ)
        self._children: dict[int, int | None] = {}  # pid -> rank; the store has none
        self._seen_at: dict[int, float] = {}
        self._cannot_fork: str | None = None
        self._trials: Trials | None = None
        self._wakeup = os.pipe()
        os.set_blocking(self._wakeup[1], False)
        signal.set_wakeup_fd(self._wakeup[1], warn_on_full_buffer=False)
        for number in _HANDLED:
            signal.signal(number, self._note_signal)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        processes.adopt_orphans()
        self._quick_exit = quick_exit
        gc.disable()  # imports make next to no garbage, and looking for it is slow

    def _note_signal(self, number: int, _: object) -> None:
        self._seen_at[number] = monotonic()

    def import_trusted(self, modules: Sequence[str]) -> None:
        """With the script's folder first on the path, so that files win as under python."""
        sys.path.insert(0, self._first_path)
        try:
            for module in (*modules, *_OUR_MODULES) if modules else ():
                import_module(module)
        except Exception as error:  # spawned ranks meet the same one, and report it
            self._cannot_fork = f"importing torch raises {type(error).__name__}"
        finally:
            sys.path.remove(self._first_path)

    def _preload(self, order: preloading.Preload) -> preloading.Preloaded:
        self.import_trusted(order.modules)
        if order.modules and not self._cannot_fork and cuda_has_started():
            self._cannot_fork = "importing torch starts CUDA"
        if self._cannot_fork or not order.modules:
            return preloading.Preloaded([os.getpid()], [], [], self._cannot_fork)
        from ddplaunch.worker.run_script import set_scene

        self._quick_exit.note_torch()
        set_scene(order.entry)
        if all(map(is_loaded, order.imports)):
            return preloading.Preloaded([os.getpid()], [i.module for i in order.imports], [], None)
        from ddplaunch.worker.trials import Trials

        self._trials = Trials(order)
        answer = self._trials.run()
        self._quick_exit.note_packages()
        return answer

    def serve(self) -> Order:
        while True:
            ready = select.select([self._channel.fileno(), self._wakeup[0]], [], [])[0]
            if self._wakeup[0] in ready:
                os.read(self._wakeup[0], 4096)
                self._reap()
            if self._channel.fileno() not in ready:
                continue
            order, descriptors = self._receive()
            match order:
                case preloading.Preload():
                    self._answer(self._preload(order))
                    if self._trials:  # with torch alone, it is not worth the time
                        release_library_pages()
                case preloading.SignalRanks(number, listeners):
                    self._relay(number, listeners)
                case preloading.ForkStore(debug):
                    if self._fork(None, descriptors):
                        self._become_store(descriptors[0], debug)
                case preloading.ForkRank():
                    if self._fork(order.rank, descriptors):
                        return self._become_rank(order, descriptors)

    def _receive(self) -> tuple[preloading.PreloaderOrder, list[int]]:
        with contextlib.suppress(OSError, ValueError):
            header, descriptors, _, _ = socket.recv_fds(self._channel, processes.HEADER_BYTES, 5)
            size, body = int.from_bytes(header, "big"), b""
            while len(body) < size and (part := self._channel.recv(size - len(body))):
                body += part
            return wire.decode(body), descriptors
        # The agent is dead, and nobody else would end its processes.
        processes.end_descendants(os.getpid())
        os._exit(1)

    def _answer(self, answer: preloading.Preloaded | preloading.Forked | preloading.Exited) -> None:
        with contextlib.suppress(OSError):
            self._channel.sendall(wire.encode(answer))

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = child
                if pid in self._children:
                    code = os.waitstatus_to_exitcode(status)
                    self._answer(preloading.Exited(self._children.pop(pid), pid, code))

    def _relay(self, number: int, listeners: Sequence[int]) -> None:
        if monotonic() - self._seen_at.pop(number, -math.inf) < _WITNESS_S:
            return  # it came to every process here, the ranks too
        ranks = {pid for pid, rank in self._children.items() if rank is not None}
        # A warning is for the script, and would kill children that do not expect it.
        warning = number in processes.WARNING_SIGNALS
        for pid in ranks.union(listeners) if warning else ranks:
            with contextlib.suppress(ProcessLookupError):
                (os.kill if warning else os.killpg)(pid, number)

    def _fork(self, rank: int | None, descriptors: Sequence[int]) -> bool:
        """True in the child, whose signals stay blocked until it has handlers of its own."""
        gc.freeze()  # else each child's collector would touch, and so copy, every object
        signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
        pid = self._trials.fork() if self._trials else os.fork()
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
        self._answer(preloading.Forked(rank, pid))
        return False

    def _become_store(self, listener: int, debug: bool) -> None:
        try:
            from ddplaunch.worker.store import serve_store

            serve_store(listener, debug)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)

    def _become_rank(self, fork: preloading.ForkRank, descriptors: Sequence[int]) -> Order:
        for stream, descriptor in enumerate(descriptors[:2], start=1):
            os.dup2(descriptor, stream)
            os.close(descriptor)
        for number in _HANDLED:
            ignored = number in processes.WARNING_SIGNALS
            signal.signal(number, signal.SIG_IGN if ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTERM] * fork.script.polls_stop)
        order = Order(fork.script, descriptors[2:])
        if fork.cpus:
            os.sched_setaffinity(0, fork.cpus)
        outdated = self._trials and self._trials.is_outdated(fork.variables)
        if fork.method == "spawn" or self._cannot_fork or outdated:
            order.spawn({**self._env, **fork.variables})
        os.environ.update(fork.variables)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.modules["torch"].default_generator.seed()
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        _renew_multiprocessing()
        if self._trials:
            self._trials.hand_to_rank()
        gc.enable()
        return order._replace(torch_first=True, forked=True)
