"""The signals that a shell or an agent gets, taken on its event loop."""

import asyncio
import signal
from collections.abc import Callable

from ddplaunch.base.processes import RELAYED_SIGNALS, WARNING_SIGNALS, handled_signals


class Signals:
    def __init__(self, on_signal: Callable[[int, bool], None]) -> None:
        """`on_signal` is given the number, and whether that signal has come before."""
        self.seen: list[int] = []
        self._on_signal = on_signal

    def __enter__(self) -> "Signals":
        for number in handled_signals():
            asyncio.get_running_loop().add_signal_handler(number, self.take, number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, RELAYED_SIGNALS)
        return self

    def __exit__(self, *_: object) -> None:
        for number in RELAYED_SIGNALS:  # a late signal must not replace the job's status
            asyncio.get_running_loop().remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)

    def take(self, number: int) -> None:
        again = number in self.seen
        self.seen.append(number)
        self._on_signal(number, again)

    @property
    def stops(self) -> list[int]:
        """Those that are more than a warning."""
        return [number for number in self.seen if number not in WARNING_SIGNALS]
