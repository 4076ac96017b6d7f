"""A rank's pipes to its agent, where it has one."""

import fcntl
import os
import resource
import threading
from collections.abc import Sequence
from typing import NamedTuple

from ddplaunch.base import wire
from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import say
from ddplaunch.comms import protocol

_HIGH_DESCRIPTOR = 900  # below what select() can take


class _Pipes(NamedTuple):
    from_agent: int
    to_agent: int
    dumps: int
    pid: int
    inode: int


_pipes: _Pipes | None = None
_lock = threading.Lock()


def connect(descriptors: Sequence[int]) -> int:
    """Take over the agent's pipes, and return the one for faulthandler's dumps.

    They move to high numbers, which a script that closes all its files will not be given again.
    """
    global _pipes
    lowest = min(_HIGH_DESCRIPTOR, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
    from_agent, to_agent, dumps = (
        fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, lowest) for each in descriptors
    )
    for descriptor in descriptors:
        os.close(descriptor)
    _pipes = _Pipes(from_agent, to_agent, dumps, os.getpid(), os.fstat(to_agent).st_ino)
    return dumps


def is_connected() -> bool:
    """Tell whether this process has an agent. A rank's own children never speak for it."""
    if _pipes and _pipes.pid == os.getpid():
        with ignoring(OSError):
            return os.fstat(_pipes.to_agent).st_ino == _pipes.inode
    return False


def descriptors() -> Sequence[int]:
    """Return the pipes from the agent, to it and for dumps; or nothing, if there is no agent."""
    return _pipes[:3] if _pipes else ()


def tell(message: object) -> bool:
    """Send a message, and return whether an agent hears it."""
    if _pipes and is_connected():
        with ignoring(OSError), _lock:
            with open(_pipes.to_agent, "wb", closefd=False) as channel:
                channel.write(wire.encode(message))
            return True
    return False


def warn(text: str) -> None:
    if not tell(protocol.RankWarning(text)):
        say(f"warning: {text}")
