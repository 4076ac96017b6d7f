"""This module decides which members train, which wait and who replaces whom. It has no I/O."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ddplaunch.base.ranges import compress_hosts
from ddplaunch.plan.assign import Assignment, Site, assign, in_node_order
from ddplaunch.plan.members import Member
from ddplaunch.schedulers.node_count import NodeCount


class NodeSelection(NamedTuple):
    active: Sequence[Member]  # by node rank
    replacements: Sequence[Member]  # spares that take over another's rank numbers
    added: Sequence[Member]  # spares that get new ones


def _kind(member: Member) -> tuple[bool, ...]:
    return tuple(gpu is None for gpu in member.gpus)


class Membership:
    def __init__(self, members: Sequence[Member], count: NodeCount | None) -> None:
        """Divide up the members. The first is the lead, which always trains: it has the store."""
        self.lead, self.members = members[0], {member.token: member for member in members}
        self.gone: set[str] = set()
        self.renumbers = count is not None
        self.count = count or NodeCount(least=len(members), most=len(members))
        ordered = in_node_order(members) if count else members
        others = [member for member in ordered if member is not self.lead]
        self._spares = others[self.count.most - 1 :]
        waiting = {spare.token for spare in self._spares}
        self.active = [member for member in ordered if member.token not in waiting]
        self._loading: set[str] = set()

    @property
    def spares(self) -> list[Member]:
        return [spare for spare in self._spares if spare.token not in self.gone]

    @property
    def room(self) -> int:
        return self.count.most - len(self.active)

    def is_active(self, token: str) -> bool:
        return any(member.token == token for member in self.active)

    def warning(self) -> str | None:
        """Return a warning if there are spares, but none could replace some node."""
        kinds = {_kind(spare) for spare in self.spares}
        alone = [m.host for m in self.active if m is not self.lead and _kind(m) not in kinds]
        if not kinds or not alone or self.count.least < self.count.most:
            return None
        return (
            f"no spare can take over from {compress_hosts(alone)}, as none would run the same "
            "number of ranks on the same devices. Ask for nodes that are alike."
        )

    def admit(self, member: Member) -> None:
        self.members[member.token] = member
        self._spares.append(member)
        self._loading.add(member.token)

    def note_loaded(self, token: str, is_fit: bool = True) -> None:
        self._loading.discard(token)
        self._spares = [spare for spare in self._spares if is_fit or spare.token != token]

    def newcomers(self) -> list[Member]:
        """Return the spares for which there is room, and whose imports will hold nobody up."""
        return [spare for spare in self.spares if spare.token not in self._loading][: self.room]

    def select_nodes(self, without: Collection[str] = ()) -> NodeSelection | None:
        """Choose the next attempt's members, or return None if too few would be left."""
        spares = [spare for spare in self.spares if spare.token not in without]
        active, replacements = [], []
        for member in self.active:
            if member.token not in self.gone and member.token not in without:
                active.append(member)
            elif spare := next((each for each in spares if _kind(each) == _kind(member)), None):
                spares.remove(spare)
                active.append(spare)
                replacements.append(spare)
        least, most = self.count
        # With a fixed count, a spare of another size would change the world's size unasked.
        added = spares[: most - len(active)] if least < most else []
        return (
            NodeSelection(active + added, replacements, added)
            if len(active + added) >= least
            else None
        )

    def adopt(self, selection: NodeSelection) -> None:
        """Make the selected members the active ones. One that is swapped out is not used again."""
        self.active = list(selection.active)
        chosen = {member.token for member in self.active}
        self._spares = [spare for spare in self._spares if spare.token not in chosen]

    def assignments(self, site: Site) -> Mapping[str, Assignment]:
        """Return each member's assignment by token, the lead's first. Spares get no ranks."""
        active = self.active
        if self.renumbers:
            active = [
                member._replace(node_rank=number, rank=None, world_size=None)
                for number, member in enumerate(active)
            ]
        first = sorted(active, key=lambda member: member.token != self.lead.token)
        left_out = self.gone.union(member.token for member in active)
        waiting = [member for token, member in self.members.items() if token not in left_out]
        parts = assign(first, site, waiting, self.renumbers)
        return {m.token: part for m, part in zip((*first, *waiting), parts, strict=True)}
