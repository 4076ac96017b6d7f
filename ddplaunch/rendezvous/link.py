"""A link between a member and the lead: one message of protocol.py on each line."""

import asyncio
import contextlib
import socket

from ddplaunch import wire

MAX_MESSAGE_BYTES = 4 << 20
_ROLL_CALL_SILENCE_S = 40


class LinkLost(Exception):
    def __init__(self, silent: bool = False) -> None:
        self.silent = silent  # the host stopped answering, as opposed to the process ending


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.reader_task: object = None  # asyncio itself does not keep a task alive
        self.socket: socket.socket = writer.get_extra_info("socket")
        self.allow_silence(_ROLL_CALL_SILENCE_S)

    def allow_silence(self, seconds: float) -> None:
        """The heartbeats are the kernel's, which answers for a process however busy it is."""
        settings = {
            "TCP_KEEPIDLE": min(max(1, seconds / 4), 60),
            "TCP_KEEPINTVL": min(max(1, seconds / 8), 5),
            "TCP_USER_TIMEOUT": min(seconds * 1000, 2**31 - 1),  # it replaces the count of probes
        }
        if self.socket.family != socket.AF_UNIX:
            with contextlib.suppress(OSError):  # a peer that has left already is found on reading
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for name, value in settings.items():
                    if hasattr(socket, name):
                        self.socket.setsockopt(
                            socket.IPPROTO_TCP, getattr(socket, name), int(value)
                        )

    @classmethod
    async def over(cls, connected: socket.socket) -> "Link":
        return cls(*await asyncio.open_connection(sock=connected, limit=MAX_MESSAGE_BYTES))

    @classmethod
    async def to(cls, address: str, port: int) -> "Link":
        return cls(*await asyncio.open_connection(address, port, limit=MAX_MESSAGE_BYTES))

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.encode(message))

    async def receive(self) -> object:
        try:
            return wire.decode(await self._reader.readline())
        except (ValueError, ConnectionError):  # the end, junk, or too much
            raise LinkLost from None
        except OSError:
            raise LinkLost(silent=True) from None

    async def flush(self) -> None:
        self._writer.transport.set_write_buffer_limits(0)
        with contextlib.suppress(OSError):
            await self._writer.drain()

    def close(self) -> None:
        self._writer.close()
