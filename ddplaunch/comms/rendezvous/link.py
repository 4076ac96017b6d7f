"""Carry the messages of comms/protocol.py between a member and the lead, one on each line."""

import asyncio
import socket

from ddplaunch.base import wire
from ddplaunch.base.debug import ignoring
from ddplaunch.comms.rendezvous.keepalive import KeepaliveConnection, keep_alive

MAX_MESSAGE_BYTES = 4 << 20
_RENDEZVOUS_SILENCE_S, _PROBE_S = 40, 5


class LinkLost(Exception):
    """The link has ended, or its peer sent something that is not a message."""

    def __init__(self, silent: bool = False) -> None:
        self.silent = silent  # the host stopped answering, as opposed to the process ending


class Link:
    """One end of the connection between a member and the lead."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.reader_task: object = None  # asyncio itself does not keep a task alive.
        self.socket: socket.socket = writer.get_extra_info("socket")
        self.keepalive: KeepaliveConnection | None = None  # An agent's link over TCP has one.
        if self.socket.family != socket.AF_UNIX:
            keep_alive(self.socket, _PROBE_S, _RENDEZVOUS_SILENCE_S)

    def allow_silence(self, seconds: float) -> None:
        """Let the keepalive connection decide from now on when the peer is lost."""

        def on_end(closed_by_peer: "asyncio.Future[bool]") -> None:
            # A peer that has left may have sent more, so then the link's own end counts.
            if not closed_by_peer.cancelled() and not closed_by_peer.result():
                self._reader.set_exception(TimeoutError())

        if self.keepalive:
            # After an outage, the next retransmission may take as long again.
            keep_alive(self.socket, _PROBE_S, 2 * (seconds + _PROBE_S))
            self.keepalive.watch(seconds).add_done_callback(on_end)

    async def give_up(self) -> float:
        """Close the link. Return the seconds after which the peer is sure to run no rank."""
        fence_s = await self.keepalive.cut() if self.keepalive else 0
        self.close()
        return fence_s

    def into_keepalive(self) -> KeepaliveConnection:
        keepalive = KeepaliveConnection(self.socket.dup())
        self.close()
        return keepalive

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
        except (ValueError, ConnectionError):  # The stream ended, or held junk or too long a line.
            raise LinkLost from None
        except OSError:
            raise LinkLost(silent=True) from None

    async def flush(self) -> None:
        self._writer.transport.set_write_buffer_limits(0)
        with ignoring(OSError):
            await self._writer.drain()

    def close(self) -> None:
        self._writer.close()
