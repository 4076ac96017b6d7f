"""Agree on one call of should_stop() at which all ranks stop, with no collective.

Each call counts. When a rank is warned it sets a key in the store. On seeing the key, a thread in
each rank closes a gate and publishes its count. The call after the highest count returns True.
Rank 0 asks for a periodic save in the same way, and a new round begins after that.
"""

import itertools
import math
import signal
import threading
import time
from collections.abc import Sequence
from typing import Literal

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

Verdict = Literal["save", "stop"] | None


def ask_agent(
    config: RankConfig, news: protocol.Listening | protocol.AskRequeue
) -> protocol.Heard | None:
    """Tell the agent, also from a process below a rank. Return None if there is no agent."""
    if not config.agent_socket:
        return None
    answer = control.ask(config.agent_socket, protocol.FromRank(config.restart_count, news))
    return answer if isinstance(answer, protocol.Heard) else None


class Stopper:
    def __init__(
        self, world: World, numbers: Sequence[int] = _ALL, yields_to_script: bool = False
    ) -> None:
        """Listen for these signals, or with `yields_to_script`, those that the script leaves."""
        config, prefix = world.config, f"{world.prefix}/{world.next_key('stop')}"
        self.save_at = math.inf  # when to ask for a save
        self._numbers, self._yields_to_script = numbers, yields_to_script
        self._size = config.world_size
        self._calls = 0
        self._agreed: tuple[float, Verdict] = math.inf, None  # from which call on
        self._gate = threading.Lock()
        self._leaving, self._has_left = threading.Event(), threading.Event()
        self._had_term = signal_handlers.is_listening(signal.getsignal(signal.SIGTERM))
        if self._size > 1:
            # It has a connection of its own, since the script may block on the main one.
            store = PrefixStore(f"{prefix}/stop", connect_store(config))
            in_hidden_thread(lambda: self._agree(store))
            world.before_leaving.append(self.close)
        else:
            self._has_left.set()
        self._listen([n for n in numbers if yields_to_script or n != signal.SIGTERM])
        if signal.SIGTERM in numbers:
            loader_workers.shield()
        if numbers:
            heard = ask_agent(config, protocol.Listening(list(numbers)))
            if heard and heard.warned and not self._leaves_to_script(WARNING_SIGNALS):
                signal_handlers.request_stop()

    def _leaves_to_script(self, numbers: Sequence[int]) -> bool:
        return self._yields_to_script and any(map(signal_handlers.script_handles, numbers))

    def _listen(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            if not self._leaves_to_script([number]):
                signal_handlers.listen(number)

    def should_stop(self) -> bool:
        return self.verdict() == "stop"

    def verdict(self) -> Verdict:
        self._listen(self._numbers)
        if self._size == 1:
            return self._wish()
        with self._gate:
            self._calls += 1
            at, verdict = self._agreed
            if self._calls < at:
                return None
            if verdict == "save":
                self._agreed = math.inf, None
            return verdict

    def _wish(self) -> Verdict:
        if signal_handlers.stop_requested:
            return "stop"
        if time.monotonic() < self.save_at:
            return None
        self.save_at = math.inf
        return "save"

    def close(self) -> None:
        self._leaving.set()
        self._has_left.wait()

    def let_term_end_the_rank(self) -> None:
        if not self._had_term:
            signal_handlers.stop_deferring_term()

    def _agree(self, store: Store) -> None:
        poll_s = max(_POLL_S, self._size / _POLLS_PER_S)
        try:
            # If the store is gone the job is over, which the script's collectives will tell it.
            with ignoring(RuntimeError):
                for number in itertools.count():
                    self._await_agreement(PrefixStore(str(number), store), poll_s)
                    while self._agreed[1] == "save" and not self._leaving.wait(poll_s / 10):
                        pass  # The next round begins when this rank has come to that call.
                    if self._agreed[1] == "stop" or self._leaving.is_set():
                        return
        finally:
            self._has_left.set()

    def _await_agreement(self, store: Store, poll_s: float) -> None:
        while not (wish := self._wish()) and not store.check(["asked"]):
            if self._leaving.wait(poll_s):
                break
        if wish == "stop":
            store.set("stop", "")
        if wish:
            store.set("asked", "")
        with self._gate:  # A rank that leaves publishes too, so that nobody waits for it.
            self._publish(store)
            while not store.check(["at"]):
                if self._leaving.wait(poll_s / 10):
                    return
            at, stops = store.get("at").split()
            self._agreed = int(at), "stop" if stops == b"True" else "save"

    def _publish(self, store: Store) -> None:
        highest = ""
        while not highest or int(highest) < self._calls:
            highest = store.compare_set("highest", highest, str(self._calls)).decode()
        if store.add("published", 1) == self._size:
            store.set("at", f"{int(store.get('highest')) + 1} {store.check(['stop'])}")
