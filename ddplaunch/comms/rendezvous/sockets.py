"""Listen on ports and dial them. The listener speaks first, so we send nothing to a stranger."""

import asyncio
import contextlib
import errno
import os
import socket
from collections.abc import Awaitable, Callable, Iterable, Sequence

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError
from ddplaunch.comms.protocol import Greeting
from ddplaunch.comms.rendezvous.link import MAX_MESSAGE_BYTES, Link, LinkLost
from ddplaunch.plan.network import DialFailure

BACKLOG = 4096
ANSWER_S = 30  # for a process whose kernel has answered; it may be very busy
_TICK_S = 0.05


class NoAnswer(Exception):
    """A failure to reach our launch at a port. Its text completes "host:port ..."."""

    def __init__(self, reason: DialFailure, text: str) -> None:
        super().__init__(text)
        self.reason = reason


def listen(address: str, ports: Iterable[int]) -> socket.socket | None:
    """Listen on the first free port. An empty address means all of them."""
    both = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in address else socket.AF_INET
    for port in ports:
        with ignoring(OSError):
            return socket.create_server(
                (address, port), family=family, backlog=BACKLOG, dualstack_ipv6=both
            )
    return None


def listen_anywhere(address: str, allowed: range | None, host: str) -> socket.socket:
    if listener := listen(address, reversed(allowed) if allowed else [0]):
        return listener
    raise no_free_port(host, allowed or ())


def no_free_port(host: str, tried: Sequence[int]) -> LaunchError:
    within = f" from {min(tried)} to {max(tried)}" if tried else ""
    return LaunchError(f"{host} has no free port{within}. Give a wider --port-range.")


async def serve(
    listener: socket.socket, on_visit: Callable[[Link], Awaitable[None]]
) -> asyncio.Server:
    async def visit(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer)
        # Python 3.11 logs a traceback for a handler that is cancelled.
        with ignoring(LinkLost, asyncio.TimeoutError, asyncio.CancelledError):
            await on_visit(link)
        link.close()

    return await asyncio.start_server(
        visit, sock=listener, backlog=BACKLOG, limit=MAX_MESSAGE_BYTES
    )


async def connect(address: str, port: int, patience_s: float) -> Link:
    connecting = asyncio.ensure_future(Link.to(address, port))
    try:
        # Count in ticks, so that time in which this process did not run is left out.
        for _ in range(round(patience_s / _TICK_S)):
            if (await asyncio.wait([connecting], timeout=_TICK_S))[0]:
                break
        else:
            raise NoAnswer(
                "dropped", "dropped the connection (no answer: a firewall, or a dead link)"
            )
        return connecting.result()
    except OSError as error:
        if error.errno == errno.ECONNREFUSED:
            raise NoAnswer(
                "refused", "refused the connection (nothing listens, or a firewall rejects)"
            ) from None
        why = os.strerror(error.errno or 0).lower()
        raise NoAnswer("unreachable", f"cannot be reached ({why})") from None
    finally:
        if not connecting.cancel() and not connecting.cancelled():
            connecting.exception()  # Otherwise asyncio logs it.


async def await_greeting(link: Link, identity: str) -> Greeting:
    """Return the greeting if the port belongs to this launch. Else close the link and raise."""
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(link.close)
        with ignoring(LinkLost, asyncio.TimeoutError):
            greeting = await asyncio.wait_for(link.receive(), ANSWER_S)
            if isinstance(greeting, Greeting) and greeting.launch == identity:
                cleanup.pop_all()
                return greeting
            if isinstance(greeting, Greeting):
                text = "belongs to another launch (is --rdzv-id the same on all hosts?)"
                raise NoAnswer("stranger", text)
    raise NoAnswer("stranger", "does not greet us (another program or version, or a frozen one)")
