"""This module tracks the lead's requests for the ranks' stacks."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ddplaunch.comms.protocol import RankStack


class _Request(NamedTuple):
    awaited: set[str]
    stacks: dict[int, RankStack]
    deadline: float
    then: Callable[[Mapping[int, RankStack]], None]


class StackRequests:
    """The open requests for stacks, each of which collects only its own answers."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._open: dict[int, _Request] = {}

    def open(
        self,
        nodes: Iterable[str],
        deadline: float,
        then: Callable[[Mapping[int, RankStack]], None],
    ) -> int:
        number = next(self._numbers)
        self._open[number] = _Request(set(nodes), {}, deadline, then)
        return number

    def take(self, number: int, node: str, stacks: Sequence[RankStack]) -> None:
        if request := self._open.get(number):
            request.awaited.discard(node)
            request.stacks.update((stack.rank, stack) for stack in stacks)

    def excuse(self, node: str) -> None:
        """Stop waiting for this node's answers."""
        for request in self._open.values():
            request.awaited.discard(node)

    @property
    def deadline(self) -> float:
        return min((request.deadline for request in self._open.values()), default=math.inf)

    def close_finished(self, now: float) -> None:
        for number, request in list(self._open.items()):
            if not request.awaited or now >= request.deadline:
                del self._open[number]
                request.then(request.stacks)
