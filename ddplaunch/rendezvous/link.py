"""A link between a member and the lead: lines of bounded JSON."""

import asyncio
import contextlib
import json
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
Message = dict[str, Any]

MAX_MESSAGE_BYTES = 1 << 20
SILENCE_S = 40
# The heartbeats are the kernel's, which answers for a process however slow or busy it is.
_KEEPALIVE = {
    "TCP_KEEPIDLE": 10,
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": (SILENCE_S - 10) // 5,
    "TCP_USER_TIMEOUT": SILENCE_S * 1000,
}


class LinkLost(Exception):
    def __init__(self, silent: bool = False) -> None:
        self.silent = silent  # the host stopped answering, as opposed to the process ending


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.socket: socket.socket = writer.get_extra_info("socket")
        if self.socket.family != socket.AF_UNIX:
            with contextlib.suppress(OSError):  # a peer that has left already is found on reading
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for name, value in _KEEPALIVE.items():
                    if hasattr(socket, name):
                        self.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    @classmethod
    async def over(cls, connected: socket.socket) -> "Link":
        return cls(*await asyncio.open_connection(sock=connected, limit=MAX_MESSAGE_BYTES))

    @classmethod
    async def to(cls, address: str, port: int) -> "Link":
        return cls(*await asyncio.open_connection(address, port, limit=MAX_MESSAGE_BYTES))

    def send(self, kind: str, **fields: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    async def receive(self) -> Message:
        try:
            message = json.loads(await self._reader.readline())
        except (ValueError, RecursionError, ConnectionError):  # the end, junk, or too much
            raise LinkLost from None
        except OSError:
            raise LinkLost(silent=True) from None
        if not isinstance(message, dict) or "kind" not in message:
            raise LinkLost
        return message

    def close(self) -> None:
        self._writer.close()


def in_background(function: Callable[[], T]) -> "Future[T]":
    """Unlike in an executor, a call that hangs (DNS, a file server) cannot delay our exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


async def in_thread(function: Callable[[], T]) -> T:
    return await asyncio.wrap_future(in_background(function))
