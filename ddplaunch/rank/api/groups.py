"""Subgroups for which each rank names only its own."""

import operator
from collections.abc import Iterable

import torch.distributed as dist

from ddplaunch.base.errors import LaunchError
from ddplaunch.plan.groups import GroupRequest, plan_groups
from ddplaunch.rank.api import peers, world


def group(ranks: Iterable[int]) -> dist.ProcessGroup | None:
    """Return the group of `ranks`. Every rank must call this, each with its own group's ranks.

    A rank that is in no group passes an empty list, and gets None.
    """
    job = peers.in_group("group")
    try:
        request = GroupRequest([operator.index(rank) for rank in ranks])
    except TypeError:
        raise LaunchError(
            f"group was given {ranks!r}. Pass a list of ranks, as in [0, 3]."
        ) from None
    if world.entered:
        request = GroupRequest(
            request.ranks, world.entered.config.node_rank, world.entered.config.gpu_id
        )
    own = None
    # torch numbers groups by counting calls, so every rank has to make each of them.
    for members, backend in plan_groups(
        [GroupRequest(*fields) for fields in job.gather("group", request)]
    ):
        made = dist.new_group(list(members), job.store.timeout, backend)
        if job.rank in members:
            own = made
    job.gather("group", None)  # else a rank could leave while its peers are still connecting to it
    return own
