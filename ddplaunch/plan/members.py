"""Define what each member tells the rendezvous, and check that the members agree."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ddplaunch.base.errors import LaunchError, UsageError
from ddplaunch.base.ranges import compress_hosts, compress_numbers
from ddplaunch.base.wire import record
from ddplaunch.detect.interfaces import Interface, Setting
from ddplaunch.plan.shape import Launch


@record
class Member(NamedTuple):
    """One participant in the rendezvous: an agent, or under init() a rank."""

    host: str
    network_id: str  # equal where loopback joins two members
    token: str  # names this member alone
    size: int
    gpus: Sequence[str | None]  # for each of its ranks, the GPU's id
    whole_node: bool = True
    node_rank: int | None = None
    rank: int | None = None
    local_rank: int | None = None
    world_size: int | None = None
    torch: str = ""
    backend: str | None = None
    gpu_pool: int = 0  # its one rank sees this many GPUs, as other tasks do
    node_rank_is_wish: bool = False
    may_share_gpus: bool = False
    problem: str | None = None  # it cannot run, and came only to say so
    interfaces: Sequence[Interface] = ()
    addressed: Sequence[str] = ()  # names of all interfaces with an address, even with no carrier
    routes: Mapping[str, str | None] = {}  # each address of the lead -> our address towards it
    port: int | None = None  # where it answers the network test, if it takes part
    interface_choice: Setting | None = None
    nccl_choice: Setting | None = None
    address_choice: Setting | None = None
    address_resolved: Sequence[str] = ()
    writer: int = 0  # its number in the output that the outer launcher reads


def disagreement(what: str, lead: str, ours: object, host: str, theirs: object) -> str:
    same = "Python environment" if what in ("torch", "ddplaunch") else "value"
    return (
        f"the nodes disagree on {what}: {lead} has {ours or 'none'}, "
        f"{host} has {theirs or 'none'}. Give every node the same {same}."
    )


class Arrivals:
    """The members that have come so far, the lead first. Adding one takes constant time."""

    def __init__(self, launch: Launch) -> None:
        self.members: list[Member] = []
        self._launch = launch
        self._claims: dict[str, Member] = {}
        self._uneven = False  # Under mpirun, a task cannot know how many other hosts have.
        self._with_several: Member | None = None

    def add(self, member: Member) -> None:
        """Count `member`, and raise if it cannot run beside the others."""
        if member.node_rank_is_wish and f"node rank {member.node_rank}" in self._claims:
            member = member._replace(node_rank=None, rank=None)
        self.members.append(member)
        lead = self.members[0]
        if member.problem:
            where = "" if member.host in member.problem else f"on {member.host}: "
            raise LaunchError(where + member.problem)
        size = "--nnodes" if lead.whole_node else "the world size"
        for what, ours, theirs in (
            (size, lead.size, member.size),
            ("torch", lead.torch, member.torch),
            ("--backend", lead.backend, member.backend),
        ):
            if ours != theirs:
                raise LaunchError(disagreement(what, lead.host, ours, member.host, theirs))
        if self._launch.task and member.whole_node != lead.whole_node:
            self._uneven = True
        if len(member.gpus) > 1:
            self._with_several = member
        if self._uneven and (several := self._with_several):
            raise UsageError(
                f"{several.host} has one task and would run {len(several.gpus)} ranks in it, while "
                "other hosts have a task for each rank. Add --nproc-per-node 1."
            )
        what, number = self._claim(member)
        first = self._claims.setdefault(f"{what} {number}", member)
        if number is not None and first is not member:
            raise UsageError(
                f"{what} {number} was given twice: to {first.host} and to {member.host}. "
                f"Give each its own, from 0 to {lead.size - 1}."
            )

    def remove(self, member: Member) -> None:
        self.members = [each for each in self.members if each.token != member.token]
        self._claims = {k: each for k, each in self._claims.items() if each.token != member.token}

    @staticmethod
    def _claim(member: Member) -> tuple[str, int | None]:
        by_node = member.whole_node and (member.node_rank is not None or member.rank is None)
        return ("node rank", member.node_rank) if by_node else ("rank", member.rank)

    def missing(self, needed: int) -> str:
        """Describe the members that have not come, by name where the scheduler gave names."""
        if (task := self._launch.task) and task.hosts:
            waiting = dict(task.hosts)
            for member in self.members:
                waiting[member.host] = waiting.get(member.host, 0) - 1
            return compress_hosts(host for host, count in waiting.items() if count > 0)
        claims = [self._claim(member) for member in self.members]
        here = compress_hosts(member.host for member in self.members)
        numbers = {number for _, number in claims}
        if None in numbers or not claims:
            return f"{needed - len(claims)} more (here: {here})"
        absent = set(range(self._launch.size)) - numbers
        return f"{claims[0][0]} {compress_numbers(absent)} (here: {here})"
