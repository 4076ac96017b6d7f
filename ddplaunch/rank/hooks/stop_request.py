"""Agree on one call of should_stop() at which all ranks stop, with no collective.

Each call counts. When a rank is warned it sets a key in the store. On seeing the key, a thread in
each rank closes a gate and publishes its count. The call after the highest count returns True.
"""

import signal
import threading
from collections.abc import Sequence

from torch.distributed import PrefixStore, Store

from ddplaunch.base.debug import ignoring
from ddplaunch.base.processes import WARNING_SIGNALS
from ddplaunch.base.threads import in_hidden_thread
from ddplaunch.comms import control, protocol
from ddplaunch.plan.rank_config import RankConfig
from ddplaunch.rank.api.stores import connect_store
from ddplaunch.rank.api.world import World
from ddplaunch.rank.hooks import loader_workers, signal_handlers

_ALL = (signal.SIGTERM, *WARNING_SIGNALS)
_POLL_S = 0.2
_POLLS_PER_S = 2000  # from all ranks together, which one store serves with ease


def ask_agent(
    config: RankConfig, news: protocol.Listening | protocol.AskRequeue
) -> protocol.Heard | None:
    """Tell the agent, also from a process below a rank. Return None if there is no agent."""
    if not config.agent_socket:
        return None
    answer = control.ask(config.agent_socket, protocol.FromRank(config.restart_count, news))
    return answer if isinstance(answer, protocol.Heard) else None


class Stopper:
    def __init__(self, world: World, numbers: Sequence[int] = _ALL) -> None:
        config, prefix = world.config, f"{world.prefix}/{world.next_key('stop')}"
        self._numbers = numbers
        self._size = config.world_size
        self._calls = 0
        self._stop_at: float = float("inf")
        self._gate = threading.Lock()
        self._leaving, self._has_left = threading.Event(), threading.Event()
        if self._size > 1:
            # It has a connection of its own, since the script may block on the main one.
            store = PrefixStore(f"{prefix}/stop", connect_store(config))
            in_hidden_thread(lambda: self._agree(store))
            world.before_leaving.append(self.close)
        for number in WARNING_SIGNALS:
            signal_handlers.listen(number)
        if signal.SIGTERM in numbers:
            loader_workers.shield()
        heard = ask_agent(config, protocol.Listening())
        if heard and heard.warned:
            signal_handlers.request_stop()

    def should_stop(self) -> bool:
        for number in self._numbers:
            signal_handlers.listen(number)
        if self._size == 1:
            return signal_handlers.stop_requested
        with self._gate:
            self._calls += 1
            return self._calls >= self._stop_at

    def close(self) -> None:
        self._leaving.set()
        self._has_left.wait()

    def _agree(self, store: Store) -> None:
        try:
            # If the store is gone the job is over, which the script's collectives will tell it.
            with ignoring(RuntimeError):
                self._await_agreement(store, max(_POLL_S, self._size / _POLLS_PER_S))
        finally:
            self._has_left.set()

    def _await_agreement(self, store: Store, poll_s: float) -> None:
        while not signal_handlers.stop_requested and not store.check(["asked"]):
            if self._leaving.wait(poll_s):
                break
        if signal_handlers.stop_requested:
            store.set("asked", "")
        with self._gate:  # A rank that leaves publishes too, so that nobody waits for it.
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
