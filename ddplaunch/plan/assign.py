"""Decide every member's ranks, and the world's backend."""

from collections.abc import Sequence
from typing import NamedTuple

from ddplaunch.errors import LaunchError, UsageError
from ddplaunch.plan.devices import needs_gpus
from ddplaunch.plan.members import Member
from ddplaunch.ranges import compress_counts


class Layout(NamedTuple):
    """One member's place in the world."""

    ranks: Sequence[int]
    node_ranks: Sequence[int]  # every rank of its node, in local order
    node_rank: int
    num_nodes: int
    world_size: int
    ranks_per_node: str  # in Slurm's form, 4(x2),1
    backend: str
    no_nccl: str | None  # why NCCL cannot span the world


def plan_ranks(members: Sequence[Member]) -> list[Layout]:
    """One layout for each member, in their order."""
    nodes = _nodes(members)
    counts = [sum(len(member.gpus) for member in node) for node in nodes]
    world_size = sum(counts)
    for member in members:
        if member.world_size not in (None, world_size):
            raise UsageError(
                f"WORLD_SIZE={member.world_size} on {member.host}, but the step has "
                f"{world_size} ranks. Unset WORLD_SIZE: ddplaunch sets it."
            )
    no_nccl = _why_no_nccl(nodes)
    backend = members[0].backend or ("gloo" if no_nccl else "nccl")
    if no_nccl and needs_gpus(backend):
        raise LaunchError(f"--backend {backend} cannot work: {no_nccl}. Use --backend gloo.")
    keep_claims = all(member.rank is not None and len(member.gpus) == 1 for member in members)
    world = (len(nodes), world_size, compress_counts(counts), backend, no_nccl)
    layouts, first = {}, 0
    for node_rank, node in enumerate(nodes):
        node_ranks: list[int] = []
        for member in node:
            start = (member.rank or 0) if keep_claims else first
            ranks = list(range(start, start + len(member.gpus)))
            first += len(ranks)
            node_ranks += ranks
            layouts[member.token] = Layout(ranks, node_ranks, node_rank, *world)
    return [layouts[member.token] for member in members]


def _nodes(members: Sequence[Member]) -> list[list[Member]]:
    """Group members into nodes, by node rank. Those that claim none get the lowest free ones."""
    groups: dict[object, list[Member]] = {}
    for member in sorted(members, key=lambda m: (m.rank or 0, m is not members[0], m.host)):
        unclaimed = member.token if member.whole_node else member.network_id
        key = unclaimed if member.node_rank is None else member.node_rank
        groups.setdefault(key, []).append(member)
    free = (number for number in range(len(groups)) if number not in groups)
    numbered = {key if isinstance(key, int) else next(free): node for key, node in groups.items()}
    return [sorted(numbered[n], key=lambda m: m.local_rank or 0) for n in sorted(numbered)]


def _why_no_nccl(nodes: Sequence[Sequence[Member]]) -> str | None:
    reasons = []
    for node in nodes:
        host, gpus = node[0].host, [gpu for member in node for gpu in member.gpus]
        used = [gpu for gpu in gpus if gpu is not None]
        if len(set(used)) < len(used):
            if not all(member.may_share_gpus for member in node):
                raise LaunchError(
                    f"{len(used)} ranks on {host} would share {len(set(used))} GPUs. Give each a "
                    "GPU (and its own LOCAL_RANK, if you set the variables), or use --devices."
                )
            reasons.append(f"ranks share a GPU on {host}")
        elif len(used) < len(gpus):
            reasons.append(f"{host} has ranks on the CPU")
        elif sum(gpu.startswith("MIG-") for gpu in used) > 1:
            reasons.append(f"ranks use MIG instances on {host}")
    return reasons[0] if reasons else None
