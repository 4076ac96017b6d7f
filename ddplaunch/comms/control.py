"""Serve and call an agent's local control socket.

`ddplaunch stacks`, the outer launcher and processes below the ranks use it. The name is in Linux's
abstract namespace, so it leaves no file behind. A connection carries one request of protocol.py,
and one answer or none.
"""

import asyncio
import os
import socket
import struct
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path

from ddplaunch.base import wire
from ddplaunch.base.debug import ignoring
from ddplaunch.comms import protocol


def worker_socket(pid: int) -> str:
    return f"ddplaunch-worker/{pid}"


def _prefix(job_id: str) -> str:
    return f"ddplaunch/{job_id}/"  # It has no uid, which a container may remap.


def own_users_pid(connection: socket.socket) -> int | None:
    """Return the peer's pid, or None if the peer belongs to another user."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("3i", credentials)
    return int(pid) if uid == os.getuid() else None


async def serve(
    job_id: str, mark: str, answer: Callable[[object, int], Awaitable[object]]
) -> str | None:
    """Open the socket and return its name. `answer` gets each request and its sender's pid."""

    async def attend(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with ignoring(asyncio.CancelledError, OSError, ValueError):
            if (pid := own_users_pid(writer.get_extra_info("socket"))) is not None:
                writer.write(wire.encode(await answer(wire.decode(await reader.readline()), pid)))
        writer.close()

    if sys.platform != "linux":
        return None
    name = f"{_prefix(job_id)}{mark}/{os.getpid()}/{os.urandom(8).hex()}"
    await asyncio.start_unix_server(attend, f"\0{name}")
    return name


def find_agents(job_id: str | None, mark: str = "") -> list[str]:
    """List the names of a job's sockets on this node. With None, list every agent's."""
    start = "ddplaunch/" if job_id is None else _prefix(job_id) + mark
    with ignoring(OSError):
        rows = Path("/proc/net/unix").read_text(errors="replace").splitlines()
        return sorted({r.rpartition(" @")[2] for r in rows if f" @{start}" in r})
    return []


def tell_agent(job_id: str, mark: str, request: object) -> bool:
    """Hand a request to an agent on this node. Return whether one took it."""
    return any(ask(name, request) for name in find_agents(job_id, mark))


def signal_agent(job_id: str, mark: str, number: int) -> bool:
    """Pass a signal for all ranks to an agent on this node. Return whether one took it."""
    return tell_agent(job_id, mark, protocol.Signalled(number))


def ask(name: str, request: object, patience_s: float = 20) -> object:
    """Send a request to the named socket, and return the answer, or None if there is none."""
    with socket.socket(socket.AF_UNIX) as connection, ignoring(OSError, ValueError):
        connection.settimeout(patience_s)
        connection.connect(f"\0{name}")
        if own_users_pid(connection) is not None:
            connection.sendall(wire.encode(request))
            with connection.makefile("rb") as answer:
                return wire.decode(answer.readline())
    return None
