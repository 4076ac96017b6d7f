"""Decide a set of subgroups from the list that each rank names, and the backend of each."""

from collections.abc import Sequence
from typing import NamedTuple

from ddplaunch.base.errors import LaunchError
from ddplaunch.base.ranges import ranks_named

_LISTS_SHOWN = 8


class GroupRequest(NamedTuple):
    ranks: Sequence[int]  # empty for no group
    node_rank: int = 0
    gpu_id: str | None = None


class Group(NamedTuple):
    ranks: tuple[int, ...]
    backend: str | None  # None for the world's


def plan_groups(requests: Sequence[GroupRequest]) -> list[Group]:
    """Return the groups to make. Every rank gets them in the same order, or the same error."""
    lists = [tuple(sorted(request.ranks)) for request in requests]
    for rank, members in enumerate(lists):
        if members and (fix := _fix_for(rank, members, len(lists))):
            raise LaunchError(f"rank {rank} called group({list(requests[rank].ranks)}). {fix}.")
    groups = sorted(set(filter(None, lists)))
    disputed = {rank for group in groups for rank in group if lists[rank] != group}
    if disputed:
        involved = disputed.union(*(group for group in groups if disputed.intersection(group)))
        raise LaunchError(
            f"the lists given to group() disagree: {who_named({r: lists[r] for r in involved})}. "
            "Give all members of a group the same list, and a rank that is in none an empty one."
        )
    # Where NCCL could span the world, the world's backend is either NCCL or the user's choice.
    upgrade = not _suits_nccl(requests)
    return [
        Group(
            group, "nccl" if upgrade and _suits_nccl([requests[rank] for rank in group]) else None
        )
        for group in groups
    ]


def who_named(lists: dict[int, tuple[int, ...]]) -> str:
    """Say which ranks gave which list, as in `ranks 0,3 named [0, 3]; rank 1 named [1, 3]`."""
    callers: dict[tuple[int, ...], list[int]] = {}
    for rank in sorted(lists):
        callers.setdefault(lists[rank], []).append(rank)
    phrases = [f"{ranks_named(ranks)} named {list(named)}" for named, ranks in callers.items()]
    more = [f"and {len(phrases) - _LISTS_SHOWN} more lists"] if phrases[_LISTS_SHOWN:] else []
    return "; ".join(phrases[:_LISTS_SHOWN] + more)


def _fix_for(rank: int, members: Sequence[int], world_size: int) -> str | None:
    if members[0] < 0 or members[-1] >= world_size:
        return f"Name only ranks from 0 to {world_size - 1}"
    if len(set(members)) < len(members):
        return "Name each rank once"
    if rank not in members:
        return "Name the group that the caller is in, or pass an empty list"
    return None


def _suits_nccl(members: Sequence[GroupRequest]) -> bool:
    """Tell whether each member has its own GPU. NCCL takes a node's MIG instances for one."""
    gpus = {
        (member.node_rank, "MIG" if member.gpu_id.startswith("MIG-") else member.gpu_id)
        for member in members
        if member.gpu_id is not None
    }
    return len(gpus) == len(members)
