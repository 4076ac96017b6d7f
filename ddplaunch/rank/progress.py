"""Sample whether this rank moves on, and whether it waits for others. The watch thread calls it."""

import statistics
import time
from collections import deque

from torch.optim.optimizer import register_optimizer_step_post_hook

from ddplaunch import protocol
from ddplaunch.rank import torch_private
from ddplaunch.rank.collective_counts import CollectiveCounts
from ddplaunch.rank.world import World
from ddplaunch.stacks import is_saving, main_thread_frames, waits_for_peers

_PULSE_S = 0.4
_STALE_S = 15  # Gloo's count of finished collectives can step back, and stay so in an idle group
_USUAL = 3  # times the median step; a longer pause is an evaluation or a save, and no sample


class Sampler:
    def __init__(self, world: World) -> None:
        self._world = world
        self._stepped = self._has_optimizer = self._moved = False
        self._collectives = CollectiveCounts()
        self._counters: tuple[int, object] = (0, {})
        self._issued: dict[str, tuple[int, float]] = {}  # by group: the count, and since when
        self._step: list[bool] = []  # whether it waited, for each sample of the step under way
        self._step_lengths: deque[int] = deque(maxlen=50)
        self._samples = self._waits = 0
        self._told_at, self._told_saving = 0.0, False
        register_optimizer_step_post_hook(self._note_step)

    def _note_step(self, *_: object) -> None:
        self._stepped = True  # and no count, on which torch.compile would compile again

    def has_unfinished_collective(self) -> bool:
        return torch_private.has_unfinished_collective()

    def sample(self) -> protocol.Pulse | None:
        """Returns a pulse when one is due."""
        calls = torch_private.calls_issued()  # before the frames: it lets the script run on
        frames, last_read_at = main_thread_frames(), self._collectives.read_at
        now, groups = time.monotonic(), self._collectives.latest(calls, frames)
        in_collective, saving = waits_for_peers(frames), is_saving(frames)
        counters = sum(calls.values()), groups
        communicated = counters != self._counters and any((counters[0], *groups))
        # Counts that were read late may show no more than our own calls.
        since = last_read_at if counters[0] == self._counters[0] else now
        self._counters = counters
        stepped, self._stepped = self._stepped, False
        self._has_optimizer |= stepped
        self._moved |= stepped or (communicated and since > self._world.own_calls_until)
        for group, (issued, _) in groups.items():
            if self._issued.get(group, (None,))[0] != issued:
                self._issued[group] = issued, now
        fresh = (
            counts for name, counts in groups.items() if now < self._issued[name][1] + _STALE_S
        )
        self._step.append(in_collective or any(issued > done for issued, done in fresh))
        if stepped if self._has_optimizer else communicated:
            self._end_step()
        if not (self._moved or saving != self._told_saving) or now < self._told_at + _PULSE_S:
            return None
        pulse = protocol.Pulse(self._moved, saving, self._samples, self._waits)
        self._told_at, self._told_saving = now, saving
        self._moved, self._samples, self._waits = False, 0, 0
        return pulse

    def _end_step(self) -> None:
        self._step_lengths.append(len(self._step))
        if len(self._step) <= _USUAL * statistics.median(self._step_lengths):
            self._samples += len(self._step)
            self._waits += sum(self._step)
        self._step.clear()
