"""Admit a host to a run that has started. Whatever is wrong with it, the run itself goes on."""

import asyncio
from collections.abc import Sequence

from ddplaunch.base.errors import LaunchError
from ddplaunch.comms.protocol import Probed, ProbeFailure
from ddplaunch.comms.rendezvous import probe, sockets
from ddplaunch.comms.rendezvous.link import Link
from ddplaunch.comms.rendezvous.store_ports import StorePorts
from ddplaunch.plan import network
from ddplaunch.plan.assign import Site, plan_ranks
from ddplaunch.plan.members import Arrivals, Member
from ddplaunch.plan.prepare import Setup


class Latecomers:
    def __init__(
        self, setup: Setup, members: Sequence[Member], site: Site, store: StorePorts
    ) -> None:
        self._setup, self._lead, self._site, self._store = setup, members[0], site, store
        # A run on one machine uses loopback, until a second machine comes.
        self._on_loopback = list(members) if network.on_one_machine(members) else []
        self._admitting = asyncio.Lock()

    async def admit(self, member: Member, link: Link) -> Site:
        """Return the site with `member` in it, or raise the reason why it cannot join."""
        # The lead numbers those who come late.
        pair = [self._lead, member._replace(node_rank=None)]
        arrivals = Arrivals(self._setup.launch)
        for each in pair:
            arrivals.add(each)
        if (ours := plan_ranks(pair[:1])[0].backend) != plan_ranks(pair)[0].backend:
            raise LaunchError(
                f"the run uses {ours}, which the ranks on {member.host} cannot. "
                "Give it GPUs as the others have, or start all with --backend gloo."
            )
        async with self._admitting:
            members = [*(self._on_loopback or pair[:1]), pair[1]]
            if self._on_loopback and network.on_one_machine(members):
                choice, self._on_loopback = network.choose_on_one_machine(members), members
            else:
                tested = await self._test(self._candidates(members), pair, link)
                choice = network.choose(members, tested, strict_address=False)
                if not self._on_loopback:  # The others keep what their own test gave them.
                    self._store.admit([member], [link])
                    return self._add_to_site(members[-1:], choice.settings[-1:])
                self._move_store(choice.address)
                self._store.admit(members, [link])
            return self._add_to_site(members, choice.settings)

    def _add_to_site(
        self, members: Sequence[Member], told: Sequence[network.InterfaceSettings]
    ) -> Site:
        added = {member.token: each for member, each in zip(members, told, strict=True)}
        self._site = self._site._replace(interfaces={**self._site.interfaces, **added})
        return self._site

    def _candidates(self, members: Sequence[Member]) -> list[network.Network]:
        """List the networks to test. One host must not move the others to a slower network."""
        networks = network.candidates(members, None)
        in_use = self._site.interfaces[self._lead.token].interface
        return [each for each in networks if self._on_loopback or each.lead.name == in_use]

    async def _test(
        self, networks: Sequence[network.Network], pair: Sequence[Member], link: Link
    ) -> list[network.Network]:
        failures: list[ProbeFailure] = []
        for member, order in probe.plan_probes(pair, networks, probe.PATIENCE_S[1]):
            if member is self._lead:
                verdict: object = await probe.run_probe(
                    order, member.host, self._setup.launch.identity
                )
            else:
                link.send(order)
                verdict = await asyncio.wait_for(link.receive(), sockets.ANSWER_S)
            if not isinstance(verdict, Probed):
                raise LaunchError(f"{member.host} gave up. Raise its --join-timeout.")
            failures += verdict.failures
        return probe.with_verdicts(networks, failures)

    def _move_store(self, address: str) -> None:
        self._store.open_to(address)
        self._site = self._site._replace(store_address=address, store_port=self._store.port)
        self._on_loopback = []
