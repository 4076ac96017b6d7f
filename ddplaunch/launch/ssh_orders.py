"""This module defines the messages that pass between over_ssh.py and on_host.py.

Orders go by ssh's standard input, where `ps` does not show them and no shell reads them.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ddplaunch.base.options import Recovery
from ddplaunch.base.wire import record

READY_MARK = b"\x1eddplaunch is ready "  # A login script may print its own lines before it.
BEAT_MARK = b"\x1eddplaunch is there\n"  # from each host, at every beat
BEAT_S = 0.5
MIN_SILENCE_S = 2  # the shortest silence that can mean a lost connection


@record
class SshPlan(NamedTuple):
    hosts: Sequence[str]
    nodes: str  # for --nnodes
    ports: Sequence[int]  # the bounds of a range
    run_in: Sequence[str]
    recovery: Recovery


@record
class Prepare(NamedTuple):
    """The first order to a host, which asks it to enter `folder` and find a free port."""

    plan: SshPlan
    folder: str


@record
class HostReady(NamedTuple):
    """A host's answer to Prepare."""

    endpoint: str  # at which the others may reach it, should it lead
    addresses: Sequence[str]
    problem: str = ""


@record
class StartAgent(NamedTuple):
    arguments: Sequence[str]
    env: Mapping[str, str]


@record
class Beat(NamedTuple):
    """A keepalive message from the launch, since sshd may take hours to notice that it is gone."""

    signal: int = 0  # a signal to pass on to the agent, or 0
