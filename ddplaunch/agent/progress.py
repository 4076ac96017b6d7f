"""This module reports a node's progress to the lead: at once after a pause, else twice a second."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path

from ddplaunch.agent.rank_process import Rank
from ddplaunch.base.debug import ignoring
from ddplaunch.comms import protocol

_TICK_S = 0.5
_SAVE_BYTES = 64 << 10  # in one tick; less counts as logging, unless the rank is saving


class NodeProgress:
    """The progress that one node's ranks have made since the lead was last told."""

    def __init__(self, attempt: int, send: Callable[[protocol.Progress], None]) -> None:
        self._attempt, self._send = attempt, send
        self.has_trained = self._trained = self._wrote = False
        self._samples: Counter[int] = Counter()
        self._waits: Counter[int] = Counter()
        self._saving: dict[int, bool] = {}
        self._written: Counter[int] = Counter()
        self._sent_at = 0.0

    def hear(self, rank: int, sample: protocol.ProgressSample) -> None:
        self._trained |= sample.moved
        self._saving[rank] = sample.saving
        self._samples[rank] += sample.samples
        self._waits[rank] += sample.waits
        if time.monotonic() > self._sent_at + _TICK_S:
            self._tell()

    async def watch(self, ranks: Collection[Rank], output_counts: bool) -> None:
        """Count the ranks' writes from outside, as a writing rank may hold the interpreter lock."""
        while True:
            await asyncio.sleep(_TICK_S)
            for rank in ranks:
                written = rank.output.bytes_read if output_counts else _written_elsewhere(rank)
                more = written - self._written[rank.number]
                self._written[rank.number] += max(more, 0)
                self._trained |= output_counts and more > 0
                self._wrote |= more > (0 if self._saving.get(rank.number) else _SAVE_BYTES)
            self._tell()

    def _tell(self) -> None:
        self.has_trained |= self._trained
        if self._trained or self._wrote:
            shares = [(rank, count, self._waits[rank]) for rank, count in self._samples.items()]
            self._send(protocol.Progress(self._attempt, self._trained, shares))
            self._sent_at, self._trained, self._wrote = time.monotonic(), False, False
            self._samples.clear()
            self._waits.clear()


def _written_elsewhere(rank: Rank) -> int:
    """Return the bytes that the rank has written, apart from those sent to the agent."""
    with ignoring(OSError):
        if found := re.search(r"wchar: (\d+)", Path(f"/proc/{rank.pid}/io").read_text()):
            return int(found[1]) - rank.bytes_heard()
    return 0
