"""Sample whether this rank moves on, and whether it waits for other ranks."""

import time
from collections import deque

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ddplaunch.base.debug import ignoring
from ddplaunch.comms import protocol
from ddplaunch.comms.stacks import is_saving, waits_for_peers
from ddplaunch.rank.hooks import torch_private

_TELL_S = 0.4
_USUAL = 3  # times the median step; a longer pause is an evaluation or a save, and no sample


def _calls() -> int:
    return sum(torch_private.calls_issued().values())


class Sampler:
    """Counts a rank as waiting inside a collective, or after it has issued its step's last one."""

    def __init__(self) -> None:
        self.communicated_at = time.monotonic()
        self._stepped = self._has_optimizer = self._moved = False
        self._calls = self._calls_at_last_step = 0
        self._calls_at_steps: deque[int] = deque(maxlen=1000)  # since the last sample
        # This has the calls at each sample of the step, and whether the rank waited then.
        self._step: deque[tuple[int, bool]] = deque(maxlen=10_000)
        self._step_lengths: deque[int] = deque(maxlen=50)
        self._samples = self._waits = 0
        self._told_at, self._told_saving = 0.0, False
        self._sampled_at, self._saving_s, self._untold_step = time.monotonic(), 0.0, False
        register_optimizer_step_pre_hook(self._note_step)

    def _note_step(self, *_: object) -> None:
        self._stepped = True
        if not torch.compiler.is_compiling():  # It would compile again for each new count.
            with ignoring(Exception):
                self._calls_at_steps.append(_calls())

    def sample(self, frames: protocol.Frames) -> protocol.ProgressSample | None:
        """Take one sample, and return a message for the agent when one is due."""
        stepped, self._stepped = self._stepped, False
        steps = [self._calls_at_steps.popleft() for _ in range(len(self._calls_at_steps))]
        now, calls, saving = time.monotonic(), _calls(), is_saving(frames)
        communicated, self._calls = calls not in (0, self._calls), calls
        if communicated:
            self.communicated_at = now
        if saving:
            self._saving_s += now - self._sampled_at
        self._sampled_at = now
        self._untold_step |= stepped
        self._has_optimizer |= stepped
        self._moved |= stepped or communicated
        if stepped if self._has_optimizer else communicated:
            self._end_step(steps)
        self._step.append((calls, waits_for_peers(frames)))
        has_news = self._moved or self._saving_s or saving != self._told_saving
        if not has_news or now < self._told_at + _TELL_S:
            return None
        message = protocol.ProgressSample(
            self._moved, saving, self._samples, self._waits, self._untold_step, self._saving_s
        )
        self._saving_s, self._untold_step = 0, False
        self._told_at, self._told_saving = now, saving
        self._moved, self._samples, self._waits = False, 0, 0
        return message

    def _end_step(self, calls_at_steps: list[int]) -> None:
        last_call = None
        if calls_at_steps:
            if calls_at_steps[0] != self._calls_at_last_step:
                last_call = calls_at_steps[0]
            self._calls_at_last_step = calls_at_steps[-1]
        self._step_lengths.append(len(self._step))
        median = sorted(self._step_lengths)[len(self._step_lengths) // 2]
        if len(self._step) <= _USUAL * median:
            self._samples += len(self._step)
            self._waits += sum(waited or calls == last_call for calls, waited in self._step)
        self._step.clear()
