"""Hold the store's ports. torch's store admits anybody, so it listens on loopback alone."""

import os
import sys
from collections.abc import Iterable

from ddplaunch.base.debug import ignoring
from ddplaunch.base.processes import RELAYED_SIGNALS
from ddplaunch.comms.rendezvous import sockets
from ddplaunch.comms.rendezvous.link import Link
from ddplaunch.plan.members import Member
from ddplaunch.plan.network import is_loopback

_RELAY = os.path.join(os.path.dirname(__file__), "store_relay.py")


class StorePorts:
    """The ports are held from the rendezvous on: one only found free could go to another job."""

    def __init__(self, address: str, allowed: range | None, host: str) -> None:
        self._allowed, self._host = allowed, host
        self._to_relay: int | None = None
        outer = sockets.listen_anywhere(address, allowed, host)
        self.port: int = outer.getsockname()[1]
        if is_loopback(address):
            self.listener = outer
        else:
            same = sockets.listen("127.0.0.1", [self.port])
            self.listener = same or sockets.listen_anywhere("127.0.0.1", None, host)
            self._start_relay(outer.detach())

    def open_to(self, address: str) -> None:
        """Serve at this address too, as a run on one machine must when a second one comes."""
        outer = sockets.listen_anywhere(address, self._allowed, self._host)
        self.port = outer.getsockname()[1]
        self._start_relay(outer.detach())

    def admit(self, members: Iterable[Member], links: Iterable[Link]) -> None:
        """Let these members' machines in. One behind a NAT comes from its link's address."""
        addresses = {a for each in members for card in each.interfaces for a in card.addresses}
        for link in links:
            with ignoring(OSError, IndexError):  # The lead's own link has no address.
                addresses.add(link.socket.getpeername()[0].removeprefix("::ffff:"))
        if self._to_relay is not None:
            with ignoring(OSError), open(self._to_relay, "w", closefd=False) as relay:
                relay.write("\n".join(["", *addresses, ""]))

    def _start_relay(self, outer: int) -> None:
        reader, self._to_relay = os.pipe()
        os.set_inheritable(outer, True)
        os.posix_spawn(
            sys.executable,
            [sys.executable, "-I", "-S", _RELAY, str(outer), str(self.listener.getsockname()[1])],
            os.environ,
            # It must not hold the job's output open.
            file_actions=[
                (os.POSIX_SPAWN_DUP2, reader, 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                (os.POSIX_SPAWN_DUP2, 1, 2),
            ],
            setsigmask=RELAYED_SIGNALS,
        )
        os.close(reader)
        os.close(outer)
