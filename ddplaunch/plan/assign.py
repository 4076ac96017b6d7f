"""Assign each member its ranks for one attempt, decide the world's backend, and describe both."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ddplaunch.base.errors import LaunchError, UsageError
from ddplaunch.base.ranges import compress_counts, compress_hosts, counted, hosts_in_order
from ddplaunch.base.wire import record
from ddplaunch.plan.devices import needs_gpus
from ddplaunch.plan.members import Member
from ddplaunch.plan.network import InterfaceSettings
from ddplaunch.plan.prepare import Setup


@record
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
    gpu_pick: int = 0  # which GPU it takes, if it shares a pool of them


@record
class NetworkVerdict(NamedTuple):
    """The result of checking whether one of the lead's networks joins all nodes."""

    interface: str  # the lead's
    address: str
    problem: str | None
    failed_test: bool  # False if it was ruled out untested, as a container bridge is


class Site(NamedTuple):
    """The ids, store address and interfaces that the rendezvous has chosen for the whole run."""

    run_id: str
    launch_id: str  # TORCHELASTIC_RUN_ID
    store_address: str
    store_port: int
    interfaces: Mapping[str, InterfaceSettings]  # by member's token
    networks: Sequence[NetworkVerdict] = ()


@record
class Assignment(NamedTuple):
    """One member's part in one attempt."""

    layout: Layout
    address: str
    port: int
    interface: str | None
    variables: Mapping[str, str]
    run_id: str
    launch_id: str
    networks: Sequence[NetworkVerdict] = ()
    lead_ranks: Sequence[int] = ()
    reports_lost_lead: bool = False  # true for the one member that reports in a shared log
    hosts: str = ""  # by node rank, as in gpu[08-09]; empty if they are the scheduler's own list


def assign(
    members: Sequence[Member], site: Site, waiting: Sequence[Member] = (), renumbered: bool = False
) -> list[Assignment]:
    """Return an assignment for each member, then for each that waits. The lead comes first."""
    layouts = plan_ranks(members)
    layouts += [layouts[0]._replace(ranks=(), node_ranks=())] * len(waiting)
    everyone = [*members, *waiting]
    elsewhere = (member for member in everyone if member.network_id != members[0].network_id)
    reporter = next(elsewhere, everyone[-1])
    hosts = hosts_in_order([each.host for each in in_node_order(members)]) if renumbered else ""
    return [
        Assignment(
            layout=layout,
            address=site.store_address,
            port=site.store_port,
            interface=site.interfaces[member.token].interface,
            variables=site.interfaces[member.token].variables,
            run_id=site.run_id,
            launch_id=site.launch_id,
            networks=site.networks,
            lead_ranks=layouts[0].ranks,
            reports_lost_lead=member is reporter,
            hosts=hosts,
        )
        for member, layout in zip(everyone, layouts, strict=True)
    ]


def in_node_order(members: Sequence[Member]) -> list[Member]:
    return [member for node in _nodes(members) for member in node]


def plan_ranks(members: Sequence[Member]) -> list[Layout]:
    """Return a layout for each member, in their order, or raise if they cannot run together."""
    picks = _pick_from_pools(_nodes(members))
    nodes = _nodes([_with_pick(member, picks) for member in members])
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
    ranks_per_node = compress_counts(counts)
    layouts, first = {}, 0
    for node_rank, node in enumerate(nodes):
        node_ranks: list[int] = []
        for member in node:
            start = (member.rank or 0) if keep_claims else first
            ranks = list(range(start, start + len(member.gpus)))
            first += len(ranks)
            node_ranks += ranks
            layouts[member.token] = Layout(
                ranks=ranks,
                node_ranks=node_ranks,
                node_rank=node_rank,
                num_nodes=len(nodes),
                world_size=world_size,
                ranks_per_node=ranks_per_node,
                backend=backend,
                no_nccl=no_nccl,
                gpu_pick=picks.get(member.token, 0),
            )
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


def _pick_from_pools(nodes: Sequence[Sequence[Member]]) -> dict[str, int]:
    """Give one GPU in turn to tasks that are bound to the same set, as by --gpu-bind=closest."""
    picks = {}
    for node in nodes:
        taken: Counter[str | None] = Counter()
        for member in filter(lambda member: member.gpu_pool, node):
            picks[member.token] = taken[member.gpus[0]] % member.gpu_pool
            taken[member.gpus[0]] += 1
    return picks


def pooled_gpu_id(pick: int, pool: str | None) -> str:
    return f"{pick} of {pool}"


def _with_pick(member: Member, picks: Mapping[str, int]) -> Member:
    if member.token not in picks:
        return member
    return member._replace(gpus=[pooled_gpu_id(picks[member.token], member.gpus[0])])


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


def start_line(
    setup: Setup, assignment: Assignment, members: Sequence[Member], spares: Sequence[Member] = ()
) -> str:
    """Build the start-up line: what runs, where and since when. --dry-run gives the reasons."""
    layout, on_gpus = assignment.layout, any(device.gpu_id for device in setup.local.devices)
    size = f"{counted(layout.world_size, 'rank')} on {counted(layout.num_nodes, 'node')}"
    why = f" ({layout.no_nccl})" if layout.no_nccl and on_gpus else ""
    network = f"backend {layout.backend}{why}, interface {assignment.interface}"
    for each in assignment.networks:
        if each.failed_test:
            network += f"; {each.interface} failed its test ({each.problem})"
    where = f"on {compress_hosts(member.host for member in members)}"
    if spares:
        where += f", with {compress_hosts(spare.host for spare in spares)} to spare"
    started = f"started {time.strftime('%Y-%m-%d %H:%M:%S')} {where}"
    return f"{size}, {network}; " + ", ".join([*setup.launch.allocation.job_words(), started])
