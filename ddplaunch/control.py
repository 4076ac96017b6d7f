"""A local socket through which `ddplaunch stacks` asks a job's lead where its ranks stand."""

import asyncio
import contextlib
import json
import os
import socket
import struct
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path

_PATIENCE_S = 20


def _prefix(job_id: str) -> str:
    return f"ddplaunch/{os.getuid()}/{job_id}/"


def _is_our_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("3i", credentials)[1] == os.getuid())


async def open_peephole(job_id: str, describe: Callable[[], Awaitable[list[str]]]) -> None:
    """Its name is in Linux's abstract namespace, so it leaves no file behind."""

    async def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            if _is_our_user(writer.get_extra_info("socket")):
                writer.write(json.dumps(await describe()).encode())
        writer.close()

    if sys.platform == "linux":
        await asyncio.start_unix_server(answer, f"\0{_prefix(job_id)}{os.urandom(8).hex()}")


def look(job_id: str) -> list[list[str]]:
    """The answer of each launch of this job that is led from this node."""
    rows = Path("/proc/net/unix").read_text(errors="replace").splitlines()
    names = {row.rpartition(" @")[2] for row in rows if f" @{_prefix(job_id)}" in row}
    answers = []
    for name in sorted(names):
        with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(OSError, ValueError):
            connection.settimeout(_PATIENCE_S)
            connection.connect(f"\0{name}")
            if _is_our_user(connection):
                answers.append(json.load(connection.makefile("rb")))
    return answers
