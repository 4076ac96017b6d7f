"""This module finds steadily slow ranks, which wait less than the others. It has no I/O."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_WINDOW_S, _WINDOWS, _MIN_SAMPLES = 10, 4, 20
_LOST, _LOST_IN_EACH = 0.1, 0.02  # A rank that is 30% slower costs 0.23.
_SIGMAS = 4.5  # Chance must not name any of a thousand ranks in a day.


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
