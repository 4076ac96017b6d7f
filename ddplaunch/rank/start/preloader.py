"""Do the script's first imports once, and then fork the store and the ranks on order.

The preloader never touches CUDA, runs a tensor operation or holds a store, because each of those
would break its children.
"""

import gc
import math
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Collection, Sequence

from ddplaunch.base import processes, wire
from ddplaunch.base.debug import ignoring
from ddplaunch.comms import preloading
from ddplaunch.comms.preloading import Order
from ddplaunch.rank.hooks.after_fork import after_fork
from ddplaunch.rank.hooks.main_module import prepare_main_module
from ddplaunch.rank.start.preload import Imported, Unsafe, import_all

_HANDLED = (*processes.handled_signals(), signal.SIGCHLD)
_SAME_SIGNAL_S = 10  # a signal that reached us stands for the next relay of it, within this time


def serve(order: Order) -> tuple[Order, Collection[str]]:
    """Serve the agent. This returns only in a forked rank, with the packages that came early."""
    # Signals from the terminal must reach the agent alone. conda's Python cannot do this step in
    # posix_spawn, and a preloader that has replaced itself has done it already.
    if os.getsid(0) != os.getpid():
        os.setsid()
    return _Preloader(order).serve()


class _Preloader:
    def __init__(self, order: Order) -> None:
        """Do the imports. The agent has blocked our signals, and they stay so until then."""
        assert order.preload
        self._order, self._preload = order, order.preload
        self._env, self._path = dict(os.environ), list(sys.path)
        self._children: dict[int, int | None] = {}  # each pid's rank; the store has none
        self._seen_at: dict[int, float] = {}
        processes.adopt_orphans()
        for number in _HANDLED:
            ignored = number in order.ignored_signals
            signal.signal(number, signal.SIG_IGN if ignored else signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self._imported = self._import() if self._preload.imports else Imported()
        if self._preload.imports and "torch" not in sys.modules:
            self._preload = self._preload._replace(imports=(), reason="no import has loaded torch")
        self._listen(order.descriptors[0])
        self._ranks_handlers = {number: signal.signal(number, self._note) for number in _HANDLED}
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def _listen(self, channel: int) -> None:
        self._channel, self._wakeup = socket.socket(fileno=channel), os.pipe()
        os.set_blocking(self._wakeup[1], False)
        signal.set_wakeup_fd(self._wakeup[1], warn_on_full_buffer=False)

    def _stop_listening(self) -> None:
        signal.set_wakeup_fd(-1)
        self._channel.close()
        for descriptor in self._wakeup:
            os.close(descriptor)

    def _import(self) -> Imported:
        folder, working_folder = self._order.entry.first_path, os.getcwd()
        prepare_main_module(self._order.entry)
        os.set_inheritable(self._order.descriptors[0], False)
        gc.disable()  # Imports make next to no garbage, and looking for it is slow.
        try:
            return import_all(self._preload, folder)
        except Unsafe as unsafe:  # An import cannot be undone, so we start again without it.
            os.chdir(working_folder)
            self._order._replace(preload=unsafe.preload).replace_process(self._env)

    def _note(self, number: int, _: object) -> None:
        self._seen_at[number] = time.monotonic()

    def serve(self) -> tuple[Order, Collection[str]]:
        self._answer(preloading.Preloaded(self._preload))
        while True:
            ready = select.select([self._channel.fileno(), self._wakeup[0]], [], [])[0]
            if self._wakeup[0] in ready:
                os.read(self._wakeup[0], 4096)
                self._reap()
            if self._channel.fileno() not in ready:
                continue
            order, descriptors = self._receive()
            match order:
                case preloading.SignalRanks(number, listeners):
                    self._relay(number, listeners)
                case preloading.ForkPreloader():
                    self._fork_preloader(*descriptors)
                case preloading.ForkStore(debug):
                    if self._fork(None, descriptors):
                        self._become_store(descriptors[0], debug)
                case preloading.ForkRank():
                    if self._fork(order.rank, descriptors):
                        return self._become_rank(order, descriptors), self._imported.early

    def _receive(self) -> tuple[preloading.PreloaderOrder, list[int]]:
        with ignoring(OSError, ValueError):
            header, descriptors, _, _ = socket.recv_fds(self._channel, processes.HEADER_BYTES, 5)
            size, body = int.from_bytes(header, "big"), b""
            while len(body) < size and (part := self._channel.recv(size - len(body))):
                body += part
            return wire.decode(body), descriptors
        # The agent is dead, and nobody else would end its processes.
        processes.end_descendants(os.getpid())
        os._exit(1)

    def _answer(self, answer: preloading.Preloaded | preloading.Forked | preloading.Exited) -> None:
        with ignoring(OSError):
            self._channel.sendall(wire.encode(answer))

    def _reap(self) -> None:
        with ignoring(ChildProcessError):
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, used = child
                if pid in self._children:
                    figures = used.ru_utime + used.ru_stime, used.ru_maxrss << 10
                    code = os.waitstatus_to_exitcode(status)
                    self._answer(preloading.Exited(self._children.pop(pid), pid, code, *figures))

    def _relay(self, number: int, listeners: Sequence[int]) -> None:
        if time.monotonic() - self._seen_at.pop(number, -math.inf) < _SAME_SIGNAL_S:
            return  # It came to every process here, and so to the ranks too.
        ranks = {pid for pid, rank in self._children.items() if rank is not None}
        # A warning is for the script, and would kill children that do not expect it.
        warning = number in processes.WARNING_SIGNALS
        for pid in ranks.union(listeners) if warning else ranks:
            with ignoring(ProcessLookupError):
                (os.kill if warning else os.killpg)(pid, number)

    def _fork(self, rank: int | None, descriptors: Sequence[int]) -> bool:
        """Return True in the child, whose signals stay blocked until it has its own handlers."""
        gc.freeze()  # Otherwise each child's collector would touch, and so copy, every object.
        signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
        pid = os.fork()
        with ignoring(OSError):  # Both processes do this, since either may run first.
            os.setpgid(pid, pid)
        if pid == 0:
            processes.die_with_parent()
            self._stop_listening()
            gc.enable()
            return True
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        for descriptor in descriptors:
            os.close(descriptor)
        self._children[pid] = rank
        self._seen_at.clear()  # The new child has not seen these signals.
        self._answer(preloading.Forked(rank, pid))
        return False

    def _fork_preloader(self, channel: int, output: int) -> None:
        gc.freeze()
        if os.fork():
            os.close(channel)
        else:
            self._stop_listening()
            os.set_inheritable(channel, False)
            self._listen(channel)
            self._seen_at.clear()
            os.dup2(output, 1)
            os.dup2(output, 2)
            processes.adopt_orphans()
            with ignoring(OSError):
                self._channel.sendall(os.getpid().to_bytes(processes.HEADER_BYTES, "big"))
            self._answer(preloading.Preloaded(self._preload))
        os.close(output)

    def _become_store(self, listener: int, debug: bool) -> None:
        try:
            sys.path[:] = self._path
            from ddplaunch.rank.start.store import serve_store  # It imports torch.

            serve_store(listener, debug)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)

    def _become_rank(self, fork: preloading.ForkRank, descriptors: Sequence[int]) -> Order:
        for stream, descriptor in enumerate(descriptors[:2], start=1):
            os.dup2(descriptor, stream)
            os.close(descriptor)
        for number, handler in self._ranks_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if fork.cpus:
            os.sched_setaffinity(0, fork.cpus)
        entry = self._order.entry._replace(arguments=fork.arguments)
        order = self._order._replace(entry=entry, preload=None, descriptors=descriptors[2:])
        # If an import has set one of the rank's variables, only a fresh one shows which value wins.
        if not self._preload.imports or fork.variables.keys() & self._imported.variables:
            order.replace_process({**self._env, **fork.variables})
        os.environ.update(fork.variables)
        sys.argv[1:] = entry.arguments
        after_fork()
        for stream, data in self._imported.output.items():
            with open(stream, "wb", closefd=False) as output:
                output.write(data)
        return order
