"""What passes between over_ssh.py and on_host.py. It goes by ssh's standard input, where `ps`
does not show it and no shell reads it.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ddplaunch.base.wire import record

READY_MARK = b"\x1eddplaunch is ready "  # a login script may print lines of its own before it
BEAT_S = 0.5


@record
class SshPlan(NamedTuple):
    hosts: Sequence[str]
    nodes: str  # for --nnodes
    ports: Sequence[int]  # the bounds of a range
    run_in: Sequence[str]
    silence_s: float
    shutdown_s: float


@record
class Prepare(NamedTuple):
    plan: SshPlan
    folder: str


@record
class HostReady(NamedTuple):
    endpoint: str  # at which the others may reach it, should it lead
    addresses: Sequence[str]
    problem: str = ""


@record
class StartAgent(NamedTuple):
    arguments: Sequence[str]
    env: Mapping[str, str]


@record
class Beat(NamedTuple):
    """The launch is still there. sshd itself may take hours to notice that it is not."""

    signal: int = 0  # for the agent
