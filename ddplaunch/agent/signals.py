"""This module receives the signals of an outer launcher or an agent on its event loop."""

import asyncio
import signal
from collections.abc import Callable

from ddplaunch.base.processes import RELAYED_SIGNALS, WARNING_SIGNALS, handled_signals


class Signals:
    """A context in which signals are recorded and handed to a callback."""

    def __init__(self, on_signal: Callable[[int, bool], None]) -> None:
        """Keep `on_signal`, which is given the number and whether that signal has come before."""
        self.seen: list[int] = []
        self._on_signal = on_signal

    def __enter__(self) -> "Signals":
        for number in handled_signals():
            asyncio.get_running_loop().add_signal_handler(number, self.take, number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, RELAYED_SIGNALS)
        return self

    def __exit__(self, *_: object) -> None:
        for number in RELAYED_SIGNALS:  # A late signal must not replace the job's status.
            asyncio.get_running_loop().remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)

    def take(self, number: int) -> None:
        again = number in self.seen
        self.seen.append(number)
        self._on_signal(number, again)

    @property
    def stops(self) -> list[int]:
        """Return the signals seen so far that ask for a stop, leaving out the warnings."""
        return [number for number in self.seen if number not in WARNING_SIGNALS]
