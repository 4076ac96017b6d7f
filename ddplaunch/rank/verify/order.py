"""Observe the order in which a DataLoader that shuffles gives the batches that are trained on."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.utils import data

from ddplaunch.rank.hooks import torch_private
from ddplaunch.rank.verify import sums

_BATCHES, _SAMPLES = 8, 16  # With fewer samples, chance could repeat an order.
_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


class _Pass:
    def __init__(self, dataset: Any, sampler: Any, step: int) -> None:
        self.first_step, self.batches, self.is_told = step, 0, False
        self.digests: list[int] = []
        self.facts: dict[str, Any] = {"size": len(sampler), "shuffle": None, "object": id(dataset)}
        if type(sampler).__iter__ is data.DistributedSampler.__iter__:
            self.facts["shuffle"] = [sampler.seed, sampler.epoch]


def _shuffling(sampler: Any) -> Any:
    """Return the sampler that shuffles, among those that wrap one another."""
    for _ in range(5):
        if isinstance(sampler, _RANDOM) or getattr(sampler, "shuffle", None) is True:
            is_seeded = isinstance(sampler, data.DistributedSampler)
            return sampler if is_seeded or len(sampler) >= _SAMPLES else None
        inner = getattr(sampler, "batch_sampler", None)
        sampler = getattr(sampler, "sampler", None) if inner is None else inner
    return None


class Orders:
    def __init__(self, tell: Callable[[str, dict[str, Any]], None]) -> None:
        self._tell = tell
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self._datasets: dict[int, Any] = {}  # the last ones, so that no other gets their ids

    def fetched(self, iterator: Any, batch: Any, step: int, optimizers: int) -> None:
        """Take a batch, or with None the end of a pass. `step` counts all optimizers' steps."""
        dataset, sampler, count = torch_private.loader_state(iterator)
        if count == 1 and batch is not None:
            self._passes.pop(iterator, None)
            if (sampler := _shuffling(sampler)) is not None:
                self._passes[iterator] = _Pass(dataset, sampler, step)
        if not (current := self._passes.get(iterator)) or current.is_told:
            return
        if batch is not None:
            current.batches += 1
            current.digests += [sums.digest(batch)] if current.batches <= _BATCHES else []
        # A validation has no steps within it, or far more steps than batches.
        is_trained_on = 0 < step - current.first_step <= current.batches * optimizers
        if is_trained_on and (batch is None or current.batches >= _BATCHES):
            current.is_told, self._datasets = True, {id(dataset): dataset}
            facts = {
                "digests": current.digests,
                "optimizers": optimizers,
                "step": current.first_step + 1,
            }
            self._tell("order", current.facts | facts)
