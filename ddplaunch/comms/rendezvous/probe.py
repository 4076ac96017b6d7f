"""Test the networks: each node dials the lead and its next neighbour on every one."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence

from ddplaunch.comms.protocol import Probe, Probed, ProbeFailure, ProbeTarget
from ddplaunch.comms.rendezvous import sockets
from ddplaunch.plan.members import Member
from ddplaunch.plan.network import Network

PATIENCE_S = (1.25, 5)  # the first outlasts one lost SYN; the second is for when nothing else works


def plan_probes(
    members: Sequence[Member], networks: Sequence[Network], patience_s: float
) -> Iterator[tuple[Member, Probe]]:
    ring = sorted((m for m in members if m.port), key=lambda m: (m.node_rank or 0, m.host))
    for position, member in enumerate(ring):
        neighbour = ring[(position + 1) % len(ring)]
        others = {m.token: m for m in (members[0], neighbour) if m.token != member.token}
        targets = [
            ProbeTarget(index, other.host, network.facing[token].address, other.port or 0, token)
            for index, network in enumerate(networks)
            for token, other in others.items()
            if not network.problem
        ]
        yield member, Probe(targets, patience_s)


def with_verdicts(networks: Sequence[Network], failures: Iterable[ProbeFailure]) -> list[Network]:
    """Return the networks, each with its first failure as its problem."""
    tested = list(networks)
    for index, reason, text in failures:
        if not tested[index].problem:
            tested[index] = tested[index]._replace(problem=text, dial_failure=reason)
    return tested


async def run_probe(probe: Probe, host: str, identity: str) -> Probed:
    async def dial(target: ProbeTarget) -> ProbeFailure | None:
        try:
            link = await sockets.connect(target.address, target.port, probe.patience_s)
            greeting = await sockets.await_greeting(link, identity)
            link.close()
            if greeting.token != target.token:
                raise sockets.NoAnswer("stranger", "is another node")
        except sockets.NoAnswer as failure:
            where = f"{target.host} at {target.address} port {target.port}"
            return ProbeFailure(target.network, failure.reason, f"from {host}, {where} {failure}")
        return None

    return Probed(list(filter(None, await asyncio.gather(*map(dial, probe.targets)))))
