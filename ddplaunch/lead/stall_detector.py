"""This module decides when a pause in an attempt's progress is a stall. It has no I/O."""

import math

WARN_S = 300
_PAUSE_FACTOR = 3  # times the longest pause that has come to an end
_START_UP_FACTOR = 10  # times the limit, before the first progress


class StallDetector:
    """A record of an attempt's progress that gives the times at which to warn and to fail."""

    def __init__(self, limit_s: float | None, now: float) -> None:
        self.has_trained = False
        self.last_progress_at = now
        self._limit_s = limit_s or math.inf
        self._longest_pause_s = 0.0
        self._warned = False
        self._training_since = math.inf
        self.training_s = 0.0

    def note_progress(self, trained: bool, now: float) -> None:
        """Record progress. Writing alone does not end start-up: downloads and caches write too."""
        if self.has_trained:
            self._longest_pause_s = max(self._longest_pause_s, now - self.last_progress_at)
        self.has_trained |= trained
        if trained:
            self._training_since = min(self._training_since, now)
            self.training_s = now - self._training_since
        self.last_progress_at, self._warned = now, False

    def note_warned(self) -> None:
        self._warned = True

    @property
    def warn_at(self) -> float:
        patience_s = max(WARN_S, _PAUSE_FACTOR * self._longest_pause_s)
        return math.inf if self._warned else self.last_progress_at + patience_s

    @property
    def limit_s(self) -> float:
        return self._limit_s * (1 if self.has_trained else _START_UP_FACTOR)

    @property
    def fail_at(self) -> float:
        return self.last_progress_at + self.limit_s
