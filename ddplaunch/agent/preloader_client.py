"""Start the preloader and give it orders. This comes first, so it imports little."""

import contextlib
import os
import signal
import socket
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ddplaunch.detect.entry import Entry
from ddplaunch.processes import HEADER_BYTES, RELAYED_SIGNALS, worker_command


class Preloader(NamedTuple):
    pid: int
    channel: socket.socket
    output: int  # the reading end of its own stdout and stderr
    group: int  # of processes; it holds the copy that takes over if an import spoils this one

    def send(self, body: bytes, descriptors: Sequence[int] = ()) -> None:
        try:
            header = len(body).to_bytes(HEADER_BYTES, "big")
            socket.send_fds(self.channel, [header], descriptors)
            self.channel.sendall(body)
        except OSError:
            pass  # its death is noticed where its answers are read

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError, PermissionError):  # it had yet to make it
            os.killpg(self.group, signal.SIGKILL)
        os.waitpid(self.pid, 0)

    def succeeded_by(self, pids: Sequence[int]) -> "Preloader":
        """The caller must have adopted orphans."""
        for spoiled in pids[:-1]:
            os.waitpid(spoiled, 0)
        return self._replace(pid=pids[-1])


def start_preloader(entry: Entry, env: Mapping[str, str], import_torch: bool) -> Preloader:
    ours, theirs = socket.socketpair()
    reader, writer = os.pipe()
    theirs.set_inheritable(True)
    # The entry is there for `ps`, where every forked rank shows this command line.
    command = worker_command("preload", str(theirs.fileno()))
    command += ["torch" if import_torch else "-", entry.first_path, entry.target]
    pid = os.posix_spawn(
        command[0],
        command,
        env,
        file_actions=[(os.POSIX_SPAWN_DUP2, writer, 1), (os.POSIX_SPAWN_DUP2, writer, 2)],
        setsigmask=RELAYED_SIGNALS,
    )
    theirs.close()
    os.close(writer)
    return Preloader(pid, ours, reader, pid)
