"""should_stop(): agree on one call at which all ranks stop, with no collective.

Each call counts. When a rank is warned it sets a key in the store. On seeing the key, a thread in
each rank closes a gate and publishes its count. The call after the highest count returns True.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Sequence
from types import FrameType
from typing import Any

from torch.distributed import PrefixStore, Store

from ddplaunch import protocol
from ddplaunch.processes import WARNING_SIGNALS
from ddplaunch.rank import agent_pipe, loader_workers, warning
from ddplaunch.rank.stores import connect_store
from ddplaunch.rank.world import World

_ALL = (signal.SIGTERM, *WARNING_SIGNALS)
_POLL_S = 0.2
_POLLS_PER_S = 2000  # from all ranks together, which one store serves with ease


def script_handles(number: int) -> bool:
    handler = signal.getsignal(number)
    return callable(handler) and getattr(handler, "__module__", "") != __name__


def restore(number: int, handler: Any) -> None:
    with contextlib.suppress(ValueError, TypeError):  # not the main thread, or a handler in C
        signal.signal(number, handler)


class Stopper:
    def __init__(self, world: World, numbers: Sequence[int] = _ALL) -> None:
        config, prefix = world.config, f"{world.prefix}/{world.next_key('stop')}"
        self._numbers = numbers
        self._size = config.world_size
        self._calls = 0
        self._stop_at: float = float("inf")
        self._gate = threading.Lock()
        self._handlers: dict[int, object] = {}
        self._leaving = threading.Event()
        self._thread: threading.Thread | None = None
        if self._size > 1:
            # A connection of its own, since the script may block on the main one.
            store = PrefixStore(f"{prefix}/stop", connect_store(config))
            self._thread = threading.Thread(
                target=self._agree, args=[store], name="ddplaunch-stop", daemon=True
            )
            self._thread.start()
        self._listen(*WARNING_SIGNALS)
        loader_workers.shield()
        world.before_leaving.append(self.close)
        heard = agent_pipe.reach(config, protocol.Listening(os.getpid()))
        if heard and heard.warned:
            warning.note()

    def should_stop(self) -> bool:
        self._listen(*self._numbers)
        if self._size == 1:
            return warning.received
        with self._gate:
            self._calls += 1
            return self._calls >= self._stop_at

    def close(self) -> None:
        self._leaving.set()
        if self._thread:
            self._thread.join()

    def _listen(self, *numbers: int) -> None:
        """On every call, since the script may have set a handler of its own over ours."""
        for number in numbers:
            if signal.getsignal(number) is not self._handlers.get(number):
                self._chain(number)

    def _chain(self, number: int) -> None:
        theirs = signal.getsignal(number)

        def handler(number: int, frame: FrameType | None) -> None:
            warning.note()
            if callable(theirs):
                theirs(number, frame)

        with contextlib.suppress(ValueError):  # only the main thread may set one
            signal.signal(number, handler)
            self._handlers[number] = handler

    def _agree(self, store: Store) -> None:
        poll_s = max(_POLL_S, self._size / _POLLS_PER_S)
        # If the store is gone the job is over, and the script will hear so from its collectives.
        with contextlib.suppress(RuntimeError):
            while (
                not warning.received
                and not store.check(["asked"])
                and not self._leaving.wait(poll_s)
            ):
                pass
            if warning.received:
                store.set("asked", "")
            with self._gate:  # a rank that leaves publishes too, so that nobody waits for it
                self._publish(store)
                while not store.check(["at"]):
                    if self._leaving.wait(poll_s / 10):
                        return
                self._stop_at = int(store.get("at"))

    def _publish(self, store: Store) -> None:
        highest = ""
        while not highest or int(highest) < self._calls:
            highest = store.compare_set("highest", highest, str(self._calls)).decode()
        if store.add("published", 1) == self._size:
            store.set("at", str(int(store.get("highest")) + 1))
