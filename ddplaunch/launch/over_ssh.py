"""This module starts an agent on each host by ssh, joins their output and signals them.

It does for a list of hosts what srun does for a Slurm job.
"""

from ddplaunch.base.own_path import drop_working_directory

if __name__ == "__main__":
    drop_working_directory()

import contextlib
import functools
import math
import os
import queue
import random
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
    BEAT_MARK,
    BEAT_S,
    MIN_SILENCE_S,
    READY_MARK,
    Beat,
    HostReady,
    Prepare,
    SshPlan,
    StartAgent,
)

_CONNECT_S, _SSH_FAILED = 10, 255
_AT_ONCE, _TRIES = 8, 20  # By default, sshd drops logins beyond 10 unfinished ones.
_DROPPED = re.compile(rb"kex_exchange_identification|Connection (closed|reset) by|MaxStartups")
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
        self.name, self._news, self._plan = name, news, plan
        self.ready: HostReady | None = None
        self.tries, self.ended, self.heard_at = 0, False, time.monotonic()

    def start(self) -> None:
        """Log in. Only the main thread may, since ssh is to die with the thread that starts it."""
        self.tries, self.ended = self.tries + 1, False
        self._early_lines: list[bytes] = []
        # A master connection of ours would end the user's other logins with it.
        settings = {"BatchMode": "yes", "ControlMaster": "no", "RemoteCommand": "none"}
        command = ["ssh", "-T", f"-oConnectTimeout={_CONNECT_S}"]
        command += [*(f"-o{key}={value}" for key, value in settings.items()), "--", self.name]
        command.append(f"exec {shlex.quote(sys.executable)} -m ddplaunch.launch.on_host")
        pipe = subprocess.PIPE
        self._ssh = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, preexec_fn=die_with_parent
        )
        self._orders: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.send(Prepare(self._plan, os.getcwd()))
        in_background(self._follow)
        in_background(functools.partial(self._feed, self._ssh.stdin, self._orders))

    @property
    def is_due(self) -> bool:
        """Tell whether to log in. A busy jump host drops some logins, before any password."""
        if self.ended and not self.ready and self.tries < _TRIES:
            return bool(_DROPPED.search(b"".join(self._early_lines)))
        return not self.tries

    def give_up(self) -> None:
        """End the login. Through a master connection, ssh's own keep-alives would not."""
        self._end(lost=True)  # This comes first, as the reading thread would see only a kill.
        self._ssh.kill()

    def _end(self, lost: bool) -> None:
        if not self.ended:
            self.is_lost = lost
            if lost and self.ready:
                _write(2, f"ddplaunch: the ssh connection to {self.name} has ended\n".encode())
            self.ended = True
            self._news.put(0)

    def send(self, order: object) -> None:
        self._orders.put(order)

    @staticmethod
    def _feed(stdin: IO[bytes] | None, orders: "queue.SimpleQueue[object]") -> None:
        while stdin:  # A broken pipe ends the loop.
            stdin.write(wire.encode(orders.get()))
            stdin.flush()

    def _follow(self) -> None:
        errors = in_background(lambda: self._copy(self._ssh.stderr, 2))
        self._copy(self._ssh.stdout, 1)
        errors.result()
        self._end(lost=self._ssh.wait() == _SSH_FAILED)

    def _copy(self, pipe: IO[bytes] | None, stream: int) -> None:
        begun = b""  # A beat may come in the middle of a line.
        for line in pipe or ():
            if self.ready and line.endswith(BEAT_MARK):
                begun, self.heard_at = begun + line.removesuffix(BEAT_MARK), time.monotonic()
            elif self.ready:
                self.heard_at = math.inf  # A log that blocks us is no silence of the host's.
                _write(stream, begun + line)
                begun, self.heard_at = b"", time.monotonic()
            elif READY_MARK in line:
                self.ready = wire.decode(line.partition(READY_MARK)[2])
                self._news.put(0)
            elif stream == 2:
                self._early_lines.append(line)

    @property
    def status(self) -> int:
        return exit_status(self._ssh.wait())

    def problem(self) -> str:
        if self.ready or not self.ended or self.is_due:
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

    def _wait(self) -> int:
        if os.getppid() != self._outer_launcher_pid:
            os._exit(1)  # Each ssh dies with us, and each host then ends its agent.
        with contextlib.suppress(queue.Empty):  # Most beats bring no news, so this is not logged.
            return self._news.get(timeout=BEAT_S)
        return 0

    def connect(self) -> HostReady:
        """Wait for every host to answer before anything starts. Return the first host's answer."""
        hosts, give_up_at = self._hosts, None
        while not all(host.ready or host.problem() for host in hosts):
            logging_in = sum(bool(host.tries) and not (host.ready or host.ended) for host in hosts)
            for host in [host for host in hosts if host.is_due][: _AT_ONCE - logging_in]:
                time.sleep(random.uniform(0, host.tries / 10))
                host.start()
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
            host.heard_at = time.monotonic()
        silence_s = max(self._plan.recovery.node_timeout, MIN_SILENCE_S)
        while running := [host for host in self._hosts if not host.ended]:
            asked_at, beat = time.monotonic(), Beat(self._wait())
            for host in running:
                host.send(beat)
                host.heard_at += max(time.monotonic() - asked_at - BEAT_S, 0)  # We were suspended.
                if time.monotonic() > host.heard_at + silence_s:
                    host.give_up()
        if lost := [host.name for host in self._hosts if host.is_lost]:
            # Any agent's own result counts before this one.
            raise LaunchError(
                f"{', '.join(lost)} {'were' if lost[1:] else 'was'} lost: ssh's connection broke, "
                f"or was silent for {silence_s:g} s. Check `ssh {lost[0]} true`, then start again."
            )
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
