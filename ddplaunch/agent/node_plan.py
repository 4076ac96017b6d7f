"""Hold what an agent knows before the rendezvous, and start its preloader from that."""

import os
import signal
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ddplaunch.base import wire
from ddplaunch.base.debug import ignoring
from ddplaunch.base.processes import HEADER_BYTES, RELAYED_SIGNALS
from ddplaunch.base.threads import in_background
from ddplaunch.comms.preloading import ForkPreloader, Order, Preloaded, PreloaderOrder
from ddplaunch.detect.entry import Entry
from ddplaunch.plan.assign import Assignment
from ddplaunch.plan.prepare import Setup, node_environment
from ddplaunch.plan.start import Preload, StartPlan


class Preloader(NamedTuple):
    """The agent's handle on the process that imports packages once and then starts the ranks."""

    pid: int
    channel: socket.socket
    output: int  # the reading end of its own stdout and stderr

    def send(self, order: PreloaderOrder, descriptors: Sequence[int] = ()) -> None:
        body = wire.encode(order)
        whole = len(body).to_bytes(HEADER_BYTES, "big") + body
        with ignoring(OSError):  # Its death is noticed where its answers are read.
            # A short order goes in one piece, so that a sweep's tasks can share a channel.
            if rest := whole[socket.send_fds(self.channel, [whole], descriptors) :]:
                self.channel.sendall(rest)

    def copy(self) -> "Preloader | None":
        """Have this preloader fork another, which is no child of ours. This waits for it."""
        (ours, theirs), (reader, writer) = socket.socketpair(), os.pipe()
        self.send(ForkPreloader(), [theirs.fileno(), writer])
        theirs.close()
        os.close(writer)
        pid = int.from_bytes(ours.recv(HEADER_BYTES), "big")
        return Preloader(pid, ours, reader) if pid else None

    def kill(self) -> None:
        with ignoring(ProcessLookupError, ChildProcessError):
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)


def start_preloader(order: Order, preload: Preload, env: Mapping[str, str]) -> Preloader:
    ours, theirs = socket.socketpair()
    reader, writer = os.pipe()
    theirs.set_inheritable(True)
    command = order._replace(preload=preload, descriptors=[theirs.fileno()]).command()
    pid = os.posix_spawn(
        command[0],
        command,
        env,
        file_actions=[(os.POSIX_SPAWN_DUP2, writer, 1), (os.POSIX_SPAWN_DUP2, writer, 2)],
        setsigmask=RELAYED_SIGNALS,
    )
    theirs.close()
    os.close(writer)
    return Preloader(pid, ours, reader)


def try_preload(order: Order, preload: Preload, env: Mapping[str, str]) -> Preload:
    """Do the imports for a dry run, and return the plan as a real run would correct it."""
    if not preload.imports:
        return preload
    preloader = start_preloader(order, preload, env)
    try:
        in_background(os.fdopen(preloader.output, "rb", buffering=0).readall)
        if not (line := preloader.channel.makefile("rb").readline()):
            return Preload((), "an import ends the process")
        answer: Preloaded = wire.decode(line)
        return answer.preload
    finally:
        preloader.kill()


class NodePlan(NamedTuple):
    """One node's setup, the program that its ranks run, and the way in which they start."""

    setup: Setup
    entry: Entry
    start: StartPlan

    def start_preloader(self) -> Preloader:
        setup = self.setup
        env = node_environment(setup.env, setup.local, setup.options.logging)
        order = Order.of(
            self.entry, self.start, setup.options.startup, setup.options.recovery.watch
        )
        return start_preloader(order, self.start.preload, env)

    def log_folder(self, assignment: Assignment) -> Path | None:
        """Return the folder for the ranks' log files, or None if there are to be none."""
        logging = self.setup.options.logging
        if logging.log_dir:
            return Path(self.setup.launch.allocation.log_folder(logging.log_dir))
        if any(logging.tee.values()) or any(logging.redirects.values()):
            # torchrun also uses a temporary folder for these.
            name = f"ddplaunch-{os.getuid()}-{assignment.launch_id.replace('/', '_')}"
            return Path(self.setup.env.get("TMPDIR", "/tmp"), name)
        return None
