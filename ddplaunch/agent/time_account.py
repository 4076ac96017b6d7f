"""This module divides one attempt's time into starting, training, saving and stalling."""

import statistics
from collections import Counter, deque

from ddplaunch.comms.protocol import ProgressSample
from ddplaunch.report.usage import AttemptTimes

_STALL_S, _STALL_STEPS = 5, 5  # A stall is a pause that is longer than both.


class TimeAccount:
    """Ranks move in step, so one rank's pauses stand for all. Any rank's save counts."""

    def __init__(self, now: float, sees_steps: bool) -> None:
        self._started_at, self._rank = now, -1
        self._first_move_at = self._first_step_at = 0.0 if sees_steps else now
        self._moved_at = self._stepped_at = self._saved_at = 0.0
        self._gaps: deque[float] = deque(maxlen=50)  # between steps
        self._saving_s: Counter[int] = Counter()
        self._saving_at_move_s = self._stalled_s = self._stalled_at_save_s = 0.0

    def hear(self, rank: int, sample: ProgressSample, now: float) -> None:
        if sample.saving_s:
            self._saving_s[rank] += sample.saving_s  # type: ignore[assignment]
            self._saved_at, self._stalled_at_save_s = now, self._stalled_s
        if self._rank < 0 and sample.moved:
            self._rank, self._first_move_at = rank, now
        if rank != self._rank or not sample.moved:
            return
        self._stalled_s += self._stall_s(now) if len(self._gaps) > 1 else 0
        if sample.stepped and not self._first_step_at:  # What came before was the start.
            self._first_step_at, self._stalled_s, self._stepped_at = now, 0, 0
            self._stalled_at_save_s = 0
            self._gaps.clear()
            self._saving_s.clear()
        if sample.stepped or not self._first_step_at:
            self._gaps.extend([now - self._stepped_at] if self._stepped_at else [])
            self._stepped_at = now
        self._moved_at, self._saving_at_move_s = now, self._saving()

    def _saving(self) -> float:
        return max(self._saving_s.values(), default=0)

    def _stall_s(self, now: float) -> float:
        pause_s = now - self._moved_at - (self._saving() - self._saving_at_move_s)
        usual_s = statistics.median(self._gaps) if self._gaps else 0
        is_stall = self._moved_at and pause_s > max(_STALL_S, _STALL_STEPS * usual_s)
        return pause_s - usual_s if is_stall else 0

    def times(self, now: float) -> AttemptTimes:
        first_at = self._first_step_at or self._first_move_at
        stalled_s = self._stalled_s + (self._stall_s(now) if self._gaps else 0)
        unsaved_s = now - max(first_at, self._saved_at) - (stalled_s - self._stalled_at_save_s)
        figures = self._started_at, now, first_at, self._saving(), stalled_s, max(unsaved_s, 0)
        return AttemptTimes._make([*(round(each, 2) for each in figures), False])
