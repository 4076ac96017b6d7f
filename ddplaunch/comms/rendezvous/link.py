"""Carry the messages of comms/protocol.py between a member and the lead, one on each line.

A second connection, which carries only the kernels' keepalives, detects a lost peer.

A kernel answers for a process however busy it is. And with no data under way, each side counts its
silence from the last round trip, so both notice a cut within a second of each other, even one that
drops packets one way only. That lets the lead know when a lost node has killed its ranks.
"""

import asyncio
import socket
import struct

from ddplaunch.base import wire
from ddplaunch.base.debug import debug, ignoring

_KEEPALIVE_PROBE_S = 1
_SKEW_S = _KEEPALIVE_PROBE_S + 0.1  # between the two sides' last round trips
_KILL_S = 0.4  # for an agent to kill its ranks, or a preloader those of a dead agent
_CLOSE_S = 0.5  # for a dead process's second connection to close, after its first
_LAST_ACK = struct.Struct("56xI")  # tcpi_last_ack_recv of Linux's tcp_info, in ms
MAX_MESSAGE_BYTES = 4 << 20
_RENDEZVOUS_SILENCE_S, _LINK_PROBE_S = 40, 5


def keep_alive(connection: socket.socket, pause_s: float, silence_s: float) -> None:
    settings = {
        "TCP_KEEPIDLE": pause_s,
        "TCP_KEEPINTVL": pause_s,
        "TCP_USER_TIMEOUT": min(silence_s * 1000, 2**31 - 1),  # This replaces the count of probes.
    }
    with ignoring(OSError):  # A peer that has left already is found on reading.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in settings.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), int(value))


class KeepaliveConnection:
    """One end of the idle connection between an agent and the lead."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._limit_s = connection, 0.0
        self._closed_by_peer: asyncio.Future[bool] | None = None

    def watch(self, silence_s: float) -> "asyncio.Future[bool]":
        """Return a future: True once the peer's process ends, False once its host is silent."""
        self._limit_s = max(silence_s, 2 * _KEEPALIVE_PROBE_S)
        keep_alive(self._connection, _KEEPALIVE_PROBE_S, self._limit_s)
        self._closed_by_peer = asyncio.ensure_future(self._await_end())
        return self._closed_by_peer

    async def cut(self) -> float:
        """Reset the connection. Return the seconds after which the peer surely runs no rank."""
        ended = self._closed_by_peer
        if ended and not (await asyncio.wait([ended], timeout=_CLOSE_S))[0]:
            ended.cancel()
            await asyncio.wait([ended])
        is_dead = ended and not ended.cancelled() and ended.result()
        unaware_s = 0 if is_dead else max(0, self._left_s()) + _SKEW_S
        # Send a reset, as an orderly close would say that this process has ended.
        self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("2i", 1, 0))
        self._connection.close()
        return unaware_s + _KILL_S

    async def _await_end(self) -> bool:
        while (left_s := self._left_s()) > 0:
            try:
                reading = asyncio.get_running_loop().sock_recv(self._connection, 1)
                return not await asyncio.wait_for(reading, left_s)
            except (asyncio.TimeoutError, OSError) as error:
                if not self._is_connected():
                    debug(f"the keepalive connection broke: {error!r}")
                    break
        return False

    def _is_connected(self) -> bool:
        with ignoring(OSError):
            return bool(self._connection.getpeername())
        return False

    def _left_s(self) -> float:
        """Return the seconds of silence left. The kernel would give up only at its next probe."""
        if not hasattr(socket, "TCP_INFO"):
            return self._limit_s
        info = self._connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_ACK.size)
        return self._limit_s - int(_LAST_ACK.unpack(info)[0]) / 1000


class LinkLost(Exception):
    """The link has ended, or its peer sent something that is not a message."""

    def __init__(self, silent: bool = False) -> None:
        self.silent = silent  # the host stopped answering, as opposed to the process ending


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.reader_task: object = None  # asyncio itself does not keep a task alive.
        self.socket: socket.socket = writer.get_extra_info("socket")
        self.keepalive: KeepaliveConnection | None = None  # An agent's link over TCP has one.
        if self.socket.family != socket.AF_UNIX:
            keep_alive(self.socket, _LINK_PROBE_S, _RENDEZVOUS_SILENCE_S)

    def allow_silence(self, seconds: float) -> None:
        """Let the keepalive connection decide from now on when the peer is lost."""

        def on_end(closed_by_peer: "asyncio.Future[bool]") -> None:
            # A peer that has left may have sent more, so then the link's own end counts.
            if not closed_by_peer.cancelled() and not closed_by_peer.result():
                self._reader.set_exception(TimeoutError())

        if self.keepalive:
            # After an outage, the next retransmission may take as long again.
            keep_alive(self.socket, _LINK_PROBE_S, 2 * (seconds + _LINK_PROBE_S))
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
