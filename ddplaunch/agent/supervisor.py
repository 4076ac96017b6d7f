"""This module looks after an agent's helper processes: the preloader and the store."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable, Sequence

from ddplaunch.agent.node_plan import NodePlan, Preloader
from ddplaunch.agent.output import Output, Route
from ddplaunch.base import wire
from ddplaunch.base.debug import ignoring
from ddplaunch.base.processes import adopt_orphans, end_descendants, send_signal
from ddplaunch.comms import preloading, protocol
from ddplaunch.comms.console import Console
from ddplaunch.plan.start import Preload


class Supervisor:
    """The owner of one agent's preloader, which outlasts attempts, and of each attempt's store."""

    def __init__(self, plan: NodePlan, preloader: Preloader, console: Console) -> None:
        self.plan, self.console = plan, console
        self.warned = False  # a warning has come, which ranks may listen for only later
        self.control_socket: str | None = None
        self.for_resuming: list[protocol.RemoveOnSuccess] = []
        self.store_socket: socket.socket | None = None  # on the lead
        # The attempt that is running sets these.
        self.on_rank: Callable[[preloading.Forked | preloading.Exited], None] = lambda news: None
        self.on_death: Callable[[str], None] = lambda helper: None
        self._store_pid: int | None = None
        self._store_wanted = False
        self._store_gone = asyncio.Event()
        self._store_gone.set()
        self._output = Output(console)
        adopt_orphans()
        self._adopt(preloader)
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._resume_preloader)

    def _adopt(self, preloader: Preloader) -> None:
        self._preloader, self._decoder = preloader, wire.Decoder()
        self.alive = True
        self.loaded = asyncio.Event()  # set when the preloader has loaded or died
        self._output.follow(preloader.output, 2, Route())
        asyncio.get_running_loop().add_reader(preloader.channel, self._read_answers)

    def revive(self) -> None:
        """Replace a dead preloader."""
        if not self.alive:
            self._preloader.kill()
            self._preloader.channel.close()
            self._adopt(self.plan.start_preloader())

    @property
    def preloader_pid(self) -> int:
        return self._preloader.pid

    def order(self, order: preloading.PreloaderOrder, descriptors: Sequence[int] = ()) -> None:
        self._preloader.send(order, descriptors)

    def start_store(self) -> None:
        if self.store_socket:
            self._store_wanted = True
            self._store_gone.clear()
            debug = self.plan.setup.options.logging.debug
            self.order(preloading.ForkStore(debug), [self.store_socket.fileno()])

    async def drop_store(self) -> None:
        self._store_wanted = False
        self._kill_store()
        await self._store_gone.wait()

    def end_leftovers(self, may_live: Callable[[int], bool]) -> list[list[str]]:
        """Block until only the helpers are left, and return the commands that had to be killed."""
        if self.alive:
            return end_descendants(self._preloader.pid, lambda p: p == self._store_pid, may_live)
        # Its orphans are ours now. Our session holds what a shell started before `exec`.
        return end_descendants(os.getpid(), lambda p: os.getsid(p) == os.getsid(0), may_live)

    def close(self, ranks_are_gone: bool) -> None:
        loop = asyncio.get_running_loop()
        loop.remove_signal_handler(signal.SIGCHLD)
        loop.remove_reader(self._preloader.channel)
        if not ranks_are_gone:
            self.end_leftovers(lambda pid: False)
        self._kill_store()  # Both are killed at once, as each takes a while to give up its memory.
        self._preloader.kill()
        with ignoring(ChildProcessError):
            if self._store_pid:
                os.waitpid(self._store_pid, 0)
        self._output.close()

    def _kill_store(self) -> None:
        if self._store_pid:
            send_signal(self._store_pid, signal.SIGKILL)

    def _resume_preloader(self) -> None:
        """Continue the preloader in case it was stopped, or no rank's end would be reported."""
        send_signal(self._preloader.pid, signal.SIGCONT)  # `close` may have ended it by now.

    def _warn_of(self, done: Preload) -> None:
        """Warn of what goes against the plan or a flag, from one task of a step."""
        setup, planned = self.plan.setup, self.plan.start.preload
        warnings = [
            f"{n} is not preloaded: {why}" for n, why in done.left.items() if n in done.named
        ]
        if not done.imports and (planned.imports or done.named):
            warnings.append(f"ranks are spawned, so nothing is preloaded: {done.reason}")
        if not setup.options.logging.quiet and not (setup.launch.task and setup.launch.task.rank):
            for warning in warnings:
                self.console.say(f"warning: {warning}.")

    def _read_answers(self) -> None:
        data = b""
        with ignoring(OSError):
            data = self._preloader.channel.recv(1 << 16)
        if not data:
            asyncio.get_running_loop().remove_reader(self._preloader.channel)
            self.alive, self._store_pid = False, None  # Its children die with it.
            self.loaded.set()
            self._store_gone.set()
            self.on_death("preloader")
        for answer in self._decoder.feed(data):
            match answer:
                case preloading.Preloaded(done):
                    self._warn_of(done)
                    self.loaded.set()
                case preloading.Forked(None, pid):
                    self._store_pid = pid
                    if not self._store_wanted:
                        self._kill_store()
                case preloading.Exited(None):
                    self._store_pid = None
                    self._store_gone.set()
                    if self._store_wanted:
                        self.on_death("store")
                case _:
                    self.on_rank(answer)
