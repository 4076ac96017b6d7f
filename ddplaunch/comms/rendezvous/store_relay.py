"""Relay connections to the store, but only those that come from the run's own machines.

The arguments are a listening descriptor and the store's port on loopback. Each line of standard
input is an address to admit, and its end ends the relay. It is a process of its own, since a rank
that hosts the store may hold the interpreter lock. It imports nothing of ours, to start quickly.
Its signals stay blocked, since ranks need the store while they answer a signal for the whole job.
"""

import asyncio
import os
import socket
import sys
from typing import Any


class _End(asyncio.Protocol):
    """One of two connections, whose data goes to the other."""

    transport: Any = None
    other: "_End"

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        transport.pause_reading()

    def data_received(self, data: bytes) -> None:
        self.other.transport.write(data)

    def pause_writing(self) -> None:
        self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        self.other.transport.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        if self.other.transport:
            self.other.transport.close()


class _Relay:
    def __init__(self, store_port: int) -> None:
        self._store_port, self._addresses = store_port, b""
        self._tasks: set[asyncio.Future[None]] = set()

    async def serve(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        os.set_blocking(0, False)
        loop.add_reader(0, self._read_addresses)
        while True:
            try:
                caller, (address, *_) = await loop.sock_accept(listener)
            except OSError:  # The caller has left, or files have run out for now.
                await asyncio.sleep(0.01)
                continue
            self._read_addresses()
            if f"\n{address}\n".encode() in self._addresses:
                self._tasks.add(task := asyncio.ensure_future(self._connect(caller)))
                task.add_done_callback(self._tasks.discard)
            else:
                caller.close()

    def _read_addresses(self) -> None:
        try:
            while data := os.read(0, 1 << 16):
                self._addresses += data
        except BlockingIOError:
            return
        os._exit(0)

    async def _connect(self, caller: socket.socket) -> None:
        loop, outer, inner = asyncio.get_running_loop(), _End(), _End()
        outer.other, inner.other = inner, outer
        try:
            caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await loop.create_connection(lambda: inner, "127.0.0.1", self._store_port)
            await loop.connect_accepted_socket(lambda: outer, caller)
        except OSError:
            (outer.transport or caller).close()
            inner.connection_lost(None)
            outer.connection_lost(None)
        else:
            outer.transport.resume_reading()
            inner.transport.resume_reading()
            if inner.transport.is_closing():
                outer.transport.close()


if __name__ == "__main__":
    asyncio.run(_Relay(int(sys.argv[2])).serve(socket.socket(fileno=int(sys.argv[1]))))
