"""Agree with the other ranks through a store, whoever started the process group."""

import json
import operator
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ddplaunch import schedulers
from ddplaunch.base.errors import LaunchError
from ddplaunch.plan.groups import GroupRequest, plan_groups
from ddplaunch.rank.api import stores, world
from ddplaunch.rank.hooks import excepthook, torch_private


class Peers(NamedTuple):
    """This rank's number, the world's size, and a store that all ranks share."""

    rank: int
    size: int
    store: Any  # a Store; torch's annotations lack `append` and `timeout`

    def next_key(self, name: str) -> str:
        return stores.next_key(self.store, name, self.rank)

    def gather(self, call: str, value: object) -> list[Any]:
        """Return each rank's `value`, sent as JSON by the store, so no backend is needed."""
        key = self.next_key(call)
        self.store.append(f"{key}/values", json.dumps([self.rank, value]) + "\n")
        try:
            stores.meet(self.store, key, self.size)
        except dist.DistStoreError:
            came = self.store.add(f"{key}/count", 0)
            raise stores.PeerGone(
                f"only {came} of {self.size} ranks called {call}() in time. Call it on every rank."
            ) from None
        values = dict(map(json.loads, self.store.get(f"{key}/values").splitlines()))
        # A script may host the store in rank 0, which must then not leave before all have read.
        if self.store.add(f"{key}/read/count", 1) == self.size:
            stores.release(self.store, f"{key}/read")
        if self.rank == 0:
            stores.await_release(self.store, f"{key}/read")
        return [values[rank] for rank in range(self.size)]


def find() -> Peers:
    excepthook.hide_our_tracebacks()
    if dist.is_initialized() and (store := torch_private.default_store()):
        # torchrun keeps its store across restarts.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        store = dist.PrefixStore(f"ddplaunch/{attempt}/peers", store)
        return Peers(dist.get_rank(), dist.get_world_size(), store)
    if dist.is_initialized() or world.entered or dist.is_torchelastic_launched():
        current = world.current()
        store = dist.PrefixStore("peers", current.store)
        return Peers(current.config.rank, current.config.world_size, store)
    return Peers(0, 1, dist.HashStore())


def was_led_by_another() -> bool:
    """Tell whether this process, now alone, was a rank above 0 in a group that has ended."""
    if dist.is_initialized() or world.entered or not torch_private.had_group():
        return False
    if (rank := torch_private.former_rank()) is None:  # The script has set an excepthook since.
        task = schedulers.current().task
        rank = int(os.environ.get("RANK") or (task.rank if task else 0))
    return rank > 0


def in_group(call: str) -> Peers:
    if not dist.is_initialized():
        excepthook.hide_our_tracebacks()
        raise LaunchError(f"{call}() needs a process group. Call ddplaunch.init() first.")
    return find()


def own_device() -> torch.device:
    """Return the device that the script has chosen, or else the planned one."""
    if world.entered:
        return world.entered.choice.in_use()
    if torch.cuda.is_initialized() or (dist.is_initialized() and dist.get_backend() == "nccl"):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def group(ranks: Iterable[int]) -> dist.ProcessGroup | None:
    """Return the group of `ranks`. Every rank must call this, each with its own group's ranks.

    A rank that is in no group passes an empty list, and gets None.
    """
    job = in_group("group")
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
    requests = [GroupRequest._make(fields) for fields in job.gather("group", request)]
    own = None
    # torch numbers groups by counting calls, so every rank has to make each of them.
    for members, backend in plan_groups(requests):
        made = dist.new_group(list(members), job.store.timeout, backend)
        if job.rank in members:
            own = made
    # Otherwise a rank could leave while its peers are still connecting to it.
    job.gather("group", None)
    return own
