"""This module gathers and groups the ranks' stacks, to say where each is and who waits."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ddplaunch.base.ranges import compress_hosts, ranks_named
from ddplaunch.comms.protocol import Frames, RankStack
from ddplaunch.comms.stacks import (
    WORKER_LOOP,
    as_traceback,
    is_in_standard_library,
    may_wait_in_torch,
)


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


def place(frames: Frames) -> tuple[str, str | None, bool]:
    """Return the user's innermost line, the library call there, and whether it is a collective."""
    files = [frame[0] for frame in frames]
    not_torch = [
        n for n, f in enumerate(files) if "/torch/" not in f and not is_in_standard_library(f)
    ]
    own = [n for n in not_torch if "-packages/" not in files[n]]
    depth = (own or not_torch or [len(frames) - 1])[-1]
    inner = frames[depth + 1 :]
    collective = next((f[2] for f in inner if f[0].endswith("/distributed_c10d.py")), None)
    wrappers = ("wrapper", "_wrapped_call_impl", "_call_impl", "decorate_context")
    call = collective or next((f[2] for f in inner if f[2] not in wrappers), None)
    return f"{os.path.basename(files[depth])}:{frames[depth][1]}", call, collective is not None


def _location_key(frames: Frames) -> object:
    """Return a key that is equal for a stack and a shorter traceback that end at the same line."""
    return (place(frames), *frames[-1][:2]) if frames else None


def _groups(
    stacks: Mapping[int, Frames], victims: Collection[int], awaited: Collection[int]
) -> list[tuple[bool, list[int]]]:
    """Group the ranks by stack, and tell whether each group waits. Waiting groups come first."""
    spots = {rank: _location_key(frames) for rank, frames in stacks.items()}
    # Where a rank timed out, the others at that line wait too; under NCCL it is no collective.
    waiting = {spots[rank] for rank in victims if rank in spots}
    elsewhere = [frames for rank, frames in stacks.items() if spots[rank] not in waiting]
    if not waiting or any(not (frames and place(frames)[2]) for frames in elsewhere):
        waiting |= {_location_key(frames) for frames in elsewhere if frames and place(frames)[2]}
    groups: dict[tuple[bool, object], list[int]] = {}
    for rank, frames in sorted(stacks.items()):
        is_alike = bool(frames) and spots[rank] in waiting
        waits = (is_alike or rank in victims) and rank not in awaited
        groups.setdefault((waits, spots[rank] if waits else str(frames)), []).append(rank)
    return sorted(((waits, ranks) for (waits, _), ranks in groups.items()), key=lambda g: not g[0])


def group_stacks(
    stacks: Mapping[int, Frames],
    hosts: Mapping[int, str],
    victims: Collection[int] = (),
    awaited: Collection[int] = (),
    full: bool = False,
) -> tuple[list[str], list[int]]:
    """Return a phrase for each group, waiting ones first, and the ranks that are not waiting.

    `victims` are known to wait, and so does any rank at the same line, unless it is `awaited`.
    """
    groups = _groups(stacks, victims, awaited)
    places = Counter(place(stacks[ranks[0]]) for _, ranks in groups if stacks[ranks[0]])
    phrases, stragglers = [], []
    for waits, ranks in groups:
        who, many, frames = ranks_named(ranks), len(ranks) > 1, stacks[ranks[0]]
        if not waits:
            stragglers += ranks
            who += f" on {compress_hosts(hosts[rank] for rank in ranks)}"
        if not frames:
            phrases.append(f"{who} gave no stack")
            continue
        verb = ("wait" if many else "waits") if waits else ("are" if many else "is")
        line, call, _ = place(frames)
        phrase = f"{who} {verb}{f' in {call}' if call else ''} at {line}"
        if places[place(frames)] > 1:  # Only a library's frames tell these groups apart.
            phrase += f" ({frames[-1][2]} at {os.path.basename(frames[-1][0])}:{frames[-1][1]})"
        if any(frame[2] == WORKER_LOOP for frame in frames):
            phrase += ", in a DataLoader worker"
        phrases.append(f"{phrase}\n{as_traceback(frames)}" if full else phrase)
    return phrases, sorted(stragglers)


def group_live_stacks(
    stacks: Mapping[int, RankStack],
    running: Iterable[int],
    hosts: Mapping[int, str],
    full: bool = False,
) -> tuple[list[str], list[int]]:
    """Group the stacks of running ranks as `group_stacks` does, working out which ones wait."""
    frames = {rank: stacks[rank].frames if rank in stacks else () for rank in running}
    known = {rank: stacks.get(rank, RankStack(rank, ())) for rank in frames}
    awaited = held_up_by(known)
    # Under Gloo, ranks at one line are in one call, whatever their counts are.
    on_gpus = [rank for rank in awaited if known[rank].uses_gpu]
    return group_stacks(frames, hosts, known.keys() - awaited, on_gpus, full)


def held_up_by(stacks: Mapping[int, RankStack], victims: Collection[int] = ()) -> set[int]:
    """Return the ranks that are not waiting for others. `victims` are known to wait."""
    others = {
        rank: stack
        for rank, stack in stacks.items()
        if not (rank in victims or stack.waits or (stack.frames and place(stack.frames)[2]))
    }
    # Gloo counts sends too, so its counts may differ for good. But it waits inside torch's call.
    outside = {r: s for r, s in others.items() if s.uses_gpu or not may_wait_in_torch(s.frames)}
    awaited = _behind(outside or others) or set(outside)
    # NCCL does not count sends and receives, but a rank that waits for one has a busy GPU.
    return {rank for rank in awaited if stacks[rank].gpu_is_idle} or awaited


def _behind(suspects: Mapping[int, RankStack]) -> set[int]:
    """Return the suspects that have issued the fewest collectives, or none if all are level."""
    if silent := {rank for rank, stack in suspects.items() if not stack.calls}:
        return silent
    # A rank that waits has issued a collective which some other member of its group has not.
    fewest: dict[str, int] = {}
    for stack in suspects.values():
        for group, count in stack.calls.items():
            fewest[group] = min(count, fewest.get(group, count))
    behind = {r for r, s in suspects.items() if all(n == fewest[g] for g, n in s.calls.items())}
    return set() if behind == suspects.keys() else behind
