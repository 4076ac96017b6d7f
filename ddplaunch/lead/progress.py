"""This module judges an attempt's progress. It has no I/O.

It decides when a pause is a stall, and finds steadily slow ranks, which wait less than the others.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

WARN_S = 300
_PAUSE_FACTOR = 3  # times the longest pause that has come to an end
_START_UP_FACTOR = 10  # times the limit, before the first progress
_WINDOW_S, _WINDOWS, _MIN_SAMPLES = 10, 4, 20
_LOST, _LOST_IN_EACH = 0.1, 0.02  # A rank that is 30% slower costs 0.23.
_SIGMAS = 4.5  # Chance must not name any of a thousand ranks in a day.


class StallDetector:
    def __init__(self, limit_s: float | None, now: float) -> None:
        self.training_since = math.inf
        self.last_progress_at = now
        self._limit_s = limit_s or math.inf
        self._longest_pause_s = 0.0
        self.has_warned = False
        self.training_s = 0.0

    def note_progress(self, trained: bool, now: float) -> None:
        """Record progress. Writing alone does not end start-up: downloads and caches write too."""
        if self.training_since < math.inf:
            self._longest_pause_s = max(self._longest_pause_s, now - self.last_progress_at)
        if trained:
            self.training_since = min(self.training_since, now)
            self.training_s = now - self.training_since
        self.last_progress_at, self.has_warned = now, False

    @property
    def warn_at(self) -> float:
        patience_s = max(WARN_S, _PAUSE_FACTOR * self._longest_pause_s)
        return math.inf if self.has_warned else self.last_progress_at + patience_s

    @property
    def limit_s(self) -> float:
        return self._limit_s * (1 if self.training_since < math.inf else _START_UP_FACTOR)

    @property
    def fail_at(self) -> float:
        return self.last_progress_at + self.limit_s


class _Count(NamedTuple):
    samples: int = 0
    waits: int = 0

    @property
    def share(self) -> float:
        return self.waits / self.samples

    @property
    def variance(self) -> float:
        return self.share * (1 - self.share) / self.samples


def _total(counts: Sequence[_Count]) -> _Count:
    return _Count(sum(each.samples for each in counts), sum(each.waits for each in counts))


class Stragglers:
    """A count of how often each rank was found waiting, over the last few windows of time."""

    def __init__(self, ranks: Iterable[int], now: float) -> None:
        self._open = dict.fromkeys(ranks, _Count())
        self._windows: deque[dict[int, _Count]] = deque(maxlen=_WINDOWS)
        self._closes_at = now + _WINDOW_S

    def take(self, shares: Sequence[Sequence[int]], now: float) -> dict[int, float]:
        """Add samples. Return the slow ranks, each with the share of time that it costs others."""
        for rank, samples, waits in shares:
            self._open[rank] = _total([self._open[rank], _Count(samples, waits)])
        if now < self._closes_at:
            return {}
        self._closes_at = now + 1
        if len(self._open) < 2 or any(
            count.samples < _MIN_SAMPLES for count in self._open.values()
        ):
            return {}
        self._windows.append(self._open)
        self._open, self._closes_at = dict.fromkeys(self._open, _Count()), now + _WINDOW_S
        return self._judge() if len(self._windows) == _WINDOWS else {}

    def _judge(self) -> dict[int, float]:
        totals = {rank: _total([window[rank] for window in self._windows]) for rank in self._open}
        usual = sorted(totals.values(), key=lambda count: count.share)[len(totals) // 2]
        medians = [sorted(c.share for c in each.values())[len(each) // 2] for each in self._windows]
        slow = {}
        for rank, own in totals.items():
            lost = usual.share - own.share
            pairs = zip(medians, self._windows, strict=True)
            steady = all(median - window[rank].share >= _LOST_IN_EACH for median, window in pairs)
            if steady and lost >= max(_LOST, _SIGMAS * math.sqrt(usual.variance + own.variance)):
                slow[rank] = lost
        return slow
