"""This module starts an agent on each host by ssh, joins their output and signals them.

It does for a list of hosts what srun does for a Slurm job.
"""

from ddplaunch.base.own_path import drop_working_directory

if __name__ == "__main__":
    drop_working_directory()

import contextlib
import os
import queue
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import IO

from ddplaunch.base import wire
from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError
from ddplaunch.base.processes import (
    LEAD_VARIABLE,
    RELAYED_SIGNALS,
    WARNING_SIGNALS,
    die_with_parent,
    exit_status,
    signal_name,
)
from ddplaunch.base.threads import in_background
from ddplaunch.comms.framing import hand_over_error
from ddplaunch.launch.ssh_orders import (
    BEAT_S,
    READY_MARK,
    Beat,
    HostReady,
    Prepare,
    SshPlan,
    StartAgent,
)

_CONNECT_S, _SSH_FAILED = 10, 255
_OTHERS_S = 1  # after one host has failed, so that the error names all that do
# These describe this login, and each host has its own.
_OF_THIS_LOGIN = re.compile(
    r"SSH_\w+|XDG_(RUNTIME_DIR|SESSION_\w+)|DBUS_\w+|DISPLAY|XAUTHORITY|KRB5CCNAME|TMUX\w*"
    r"|HOSTNAME|HOME|USER|LOGNAME|SHELL|MAIL|TMPDIR"
)
_FIXES = {
    "Permission denied": "Let it take your key with no password, as with `ssh-copy-id {}`",
    "Host key verification": "Run `ssh {}` once, and check its key",
}
_writing = {1: threading.Lock(), 2: threading.Lock()}


def _write(stream: int, data: bytes) -> None:
    with _writing[stream], ignoring(OSError), open(stream, "wb", closefd=False) as out:
        out.write(data)


class _Host:
    def __init__(self, name: str, plan: SshPlan, news: "queue.SimpleQueue[int]") -> None:
        self.name, self._news, self.ended = name, news, False
        self.ready: HostReady | None = None
        self._early_lines: list[bytes] = []
        settings = {"BatchMode": "yes", "ConnectTimeout": _CONNECT_S, "ServerAliveCountMax": 4}
        settings["ServerAliveInterval"] = max(1, round(plan.recovery.node_timeout / 4))
        command = ["ssh", "-T", *(f"-o{key}={value}" for key, value in settings.items())]
        command += ["--", name, f"exec {shlex.quote(sys.executable)} -m ddplaunch.launch.on_host"]
        pipe = subprocess.PIPE
        self._ssh = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, preexec_fn=die_with_parent
        )
        self._orders: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.send(Prepare(plan, os.getcwd()))

    def listen(self) -> None:
        """Start the host's threads. Start every ssh first: a process with threads must not fork."""
        in_background(self._follow)
        in_background(self._feed)

    def send(self, order: object) -> None:
        self._orders.put(order)

    def _feed(self) -> None:
        assert self._ssh.stdin
        while True:  # A broken pipe ends the loop.
            self._ssh.stdin.write(wire.encode(self._orders.get()))
            self._ssh.stdin.flush()

    def _follow(self) -> None:
        errors = in_background(lambda: self._copy(self._ssh.stderr, 2))
        self._copy(self._ssh.stdout, 1)
        errors.result()
        if self._ssh.wait() == _SSH_FAILED and self.ready:
            _write(2, f"ddplaunch: the ssh connection to {self.name} has ended\n".encode())
        self.ended = True
        self._news.put(0)

    def _copy(self, pipe: IO[bytes] | None, stream: int) -> None:
        for line in pipe or ():
            if self.ready:
                _write(stream, line)
            elif READY_MARK in line:
                self.ready = wire.decode(line.partition(READY_MARK)[2])
                self._news.put(0)
            elif stream == 2:
                self._early_lines.append(line)

    @property
    def status(self) -> int:
        return exit_status(self._ssh.returncode)

    def problem(self) -> str:
        if self.ready or not self.ended:
            problem = self.ready and self.ready.problem
            return f"on {self.name}, {problem}" if problem else ""
        said = b"".join(self._early_lines[-1:]).decode(errors="replace").strip().rstrip(".")
        if self.status != _SSH_FAILED:
            return (
                f"{self.name} cannot run {sys.executable} with ddplaunch ({said}). "
                "Install the same environment there, at the same path."
            )
        fix = next((fix for text, fix in _FIXES.items() if text in said), "Check `ssh {} true`")
        return f"ssh cannot log in to {self.name} ({said}). {fix.format(self.name)}."


class _Launch:
    def __init__(self, plan: SshPlan) -> None:
        self._plan, self._outer_launcher_pid = plan, os.getppid()
        self._news: queue.SimpleQueue[int] = queue.SimpleQueue()  # a signal, or 0 for a host's news
        for number in RELAYED_SIGNALS:
            signal.signal(number, lambda number, _: self._news.put(number))
        self._hosts = [_Host(name, plan, self._news) for name in plan.hosts]
        for host in self._hosts:
            host.listen()

    def _wait(self) -> int:
        if os.getppid() != self._outer_launcher_pid:
            os._exit(1)  # Each ssh dies with us, and each host then ends its agent.
        with contextlib.suppress(queue.Empty):  # Most beats bring no news, so this is not logged.
            return self._news.get(timeout=BEAT_S)
        return 0

    def connect(self) -> HostReady:
        """Wait for every host to answer before anything starts. Return the first host's answer."""
        hosts, give_up_at = self._hosts, None
        while not all(host.ready or host.ended for host in hosts):
            if (number := self._wait()) and number not in WARNING_SIGNALS:
                error = LaunchError(
                    f"{signal_name(number)} came before all hosts had answered. Start again."
                )
                error.status = 128 + number
                raise error
            if give_up_at is None and any(host.problem() for host in hosts):
                give_up_at = time.monotonic() + _OTHERS_S
            if give_up_at and time.monotonic() > give_up_at:
                break
        if problems := list(filter(None, (host.problem() for host in hosts))):
            raise LaunchError(" ".join(problems[:3]))
        assert hosts[0].ready
        return hosts[0].ready

    def run(self, lead: HostReady, arguments: Sequence[str]) -> int:
        env = {
            name: text for name, text in os.environ.items() if not _OF_THIS_LOGIN.fullmatch(name)
        }
        env[LEAD_VARIABLE] = " ".join(lead.addresses)
        meeting = [f"--nnodes={self._plan.nodes}", f"--rdzv-endpoint={lead.endpoint}"]
        for number, host in enumerate(self._hosts):
            host.send(StartAgent([*meeting, f"--node-rank={number}", *arguments], env))
        while running := [host for host in self._hosts if not host.ended]:
            beat = Beat(self._wait())
            for host in running:
                host.send(beat)
        return max(host.status for host in self._hosts)


def main(plan: str, *arguments: str) -> int:
    launch = _Launch(wire.decode(plan))
    try:
        return launch.run(launch.connect(), arguments)
    except LaunchError as error:
        hand_over_error(error, os.environ)
        return error.status


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))  # Threads may be blocked in a pipe.
