"""The lead's side of the roll call: gather the members, test the networks, send out the plan."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ddplaunch import __version__
from ddplaunch.detect.interfaces import default_route_interface
from ddplaunch.errors import LaunchError
from ddplaunch.options import Options
from ddplaunch.plan import network
from ddplaunch.plan.assign import plan_ranks
from ddplaunch.plan.environment import SECRET_VARIABLE
from ddplaunch.plan.members import Member, Membership, disagreement
from ddplaunch.plan.rank_config import Assignment
from ddplaunch.plan.shape import Launch
from ddplaunch.ranges import compress_hosts, ranks_named
from ddplaunch.rendezvous import address_file, sockets
from ddplaunch.rendezvous.link import Link, LinkLost, Message, in_thread

NOTICE_S = 30
# After an error, so that late members hear it too. Slurm's tasks are sure to come.
_LINGER_S, _SLURM_LINGER_S = 5, 30
_PROBE_S = (1.25, 5)  # the first outlasts one lost SYN; the second is for when nothing else works


class Peer(NamedTuple):
    member: Member
    link: Link


class Lead:
    """After `run`, `inbox` goes on filling with what the members send."""

    def __init__(
        self,
        launch: Launch,
        options: Options,
        env: Mapping[str, str],
        me: Member,
        say: Callable[[str], None],
    ) -> None:
        self.peers: list[Peer] = []
        self.inbox: asyncio.Queue[tuple[Peer, Message]] = asyncio.Queue()
        self.ranks: dict[str, Sequence[int]] = {}  # by member's token
        self.store_socket: socket.socket | None = None
        self._launch, self._options, self._env, self._me, self._say = launch, options, env, me, say
        self._secret = env.get(SECRET_VARIABLE, "")
        self._addresses = [i.address for i in me.interfaces if network.is_routable(i.address)]
        self._membership = Membership(launch)
        self._testing: dict[str, str] = {}  # hosts that owe their verdicts, by member's token
        self._error: LaunchError | None = None
        self._own_reader: asyncio.Future[None] | None = None

    async def run(self, listener: socket.socket | None, own_link: Link) -> None:
        """Ends with a plan or an error sent to every member; `own_link` leads to the lead's own."""
        self._own_reader = asyncio.ensure_future(self._listen(Peer(self._me, own_link)))
        with contextlib.ExitStack() as cleanup:
            if listener:
                cleanup.callback((await sockets.serve(listener, self._admit)).close)
                cleanup.callback(asyncio.ensure_future(self._give_notice()).cancel)
                if self._launch.task and len(self._launch.task.hosts) > 1:
                    cleanup.callback(asyncio.ensure_future(self._publish_address(listener)).cancel)
            try:
                while len(self.peers) < self._launch.size:
                    await self._next()
                await self._place()
            except LaunchError as error:
                self._error = error
                for peer in self.peers[1:]:
                    self._tell_error(peer.link)
                linger_s = _SLURM_LINGER_S if self._launch.task else _LINGER_S
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._tell_latecomers(), linger_s)
        if self._error:
            self._tell_error(own_link)

    def _tell_error(self, link: Link) -> None:
        assert self._error is not None
        link.send("error", text=str(self._error), status=self._error.status)

    async def _tell_latecomers(self) -> None:
        while len(self.peers) < self._launch.size and not isinstance(self._error, _NobodyComes):
            peer, message = await self.inbox.get()
            if message["kind"] == "arrived":
                self.peers.append(peer)
                self._tell_error(peer.link)
            elif message["kind"] == "give_up":
                return

    async def _admit(self, link: Link) -> None:
        nonce = os.urandom(16).hex()
        link.send(
            "greeting",
            launch=self._launch.identity,
            token=self._me.token,
            addresses=self._addresses,
            nonce=nonce,
        )
        hello = await asyncio.wait_for(link.receive(), sockets.ANSWER_S)
        if not sockets.is_proved(hello, self._secret, nonce):
            link.send("denied")
            return
        try:
            member = self._read_member(hello)
        except (KeyError, TypeError):
            return
        link.send("welcome", proof=sockets.proof(self._secret, hello.get("nonce")))
        await self._listen(Peer(member, link))

    def _read_member(self, hello: Message) -> Member:
        if hello["version"] == __version__:
            return Member.from_json(hello["member"])
        host = hello["member"]["host"]  # its other fields may not be ours
        problem = disagreement("ddplaunch", self._me.host, __version__, host, hello["version"])
        return self._me._replace(host=host, token="", problem=problem)

    async def _listen(self, peer: Peer) -> None:
        self.inbox.put_nowait((peer, {"kind": "arrived"}))
        try:
            while True:
                self.inbox.put_nowait((peer, await peer.link.receive()))
        except LinkLost as lost:
            self.inbox.put_nowait((peer, {"kind": "lost", "silent": lost.silent}))

    async def _next(self) -> Message:
        peer, message = await self.inbox.get()
        host, size = peer.member.host, self._launch.size
        if message["kind"] == "arrived":
            self.peers.append(peer)
            self._membership.add(peer.member)
            if len(self.peers) > size:
                raise LaunchError(
                    f"{host} came to a launch that already has its {size} members. "
                    "Check --nnodes, and give each launch its own --rdzv-id."
                )
        elif message["kind"] == "lost":
            raise LaunchError(f"{host} left during the roll call. See its log, then start again.")
        elif message["kind"] == "unreachable":
            raise _NobodyComes(message["text"])
        elif message["kind"] == "give_up":
            raise _NobodyComes(
                f"the roll call ended after {message['after_s']:g} s, still waiting for "
                f"{self._awaited()}. Check that they are running and can reach {self._me.host} "
                f"({', '.join(self._addresses) or 'loopback'}), or raise --join-timeout."
            )
        elif message["kind"] == "probed":
            del self._testing[peer.member.token]
        return message

    def _awaited(self) -> str:
        if len(self.peers) < self._launch.size:
            return self._membership.missing()
        return f"{compress_hosts(self._testing.values()) or self._me.host} to test the networks"

    async def _give_notice(self) -> None:
        pause_s = NOTICE_S
        while True:
            await asyncio.sleep(pause_s)
            if not self._error:
                self._say(f"{self._me.host} is still waiting for {self._awaited()}")
            pause_s *= 2

    async def _publish_address(self, listener: socket.socket) -> None:
        await asyncio.sleep(address_file.DELAY_S)
        if len(self.peers) == self._launch.size:
            return
        file = address_file.AddressFile(self._launch.identity, self._env)
        with file.left(port=listener.getsockname()[1], addresses=self._addresses):
            while "error" not in (content := await in_thread(file.read)):
                await asyncio.sleep(address_file.DELAY_S)
            await asyncio.sleep(address_file.READING_S)
        self.inbox.put_nowait((self.peers[0], {"kind": "unreachable", "text": content["error"]}))

    async def _place(self) -> None:
        members = self._membership.members
        layouts = plan_ranks(members)
        networks: list[network.Network] = []
        if network.on_one_machine(members):
            choice = network.choose_on_one_machine(members)
        else:
            choice, networks = await self._choose_network(members)
        if choice.warning:
            self._say(f"warning: {choice.warning}")
        # Held from now on: a port that was only found free could go to another job.
        allowed = self._options.port_range
        self.store_socket = sockets.listen_anywhere(choice.address, allowed, self._me.host)
        verdicts = [(each.lead.name, each.lead.address, each.problem) for each in networks]
        named = "rdzv_id" in self._options.sources
        run_id = self._options.rdzv_id if named else self._me.token[:12]
        lead = f"{ranks_named(layouts[0].ranks)} on {self._me.host}"
        reports_lost_lead = next(
            (m for m in members if m.network_id != self._me.network_id), members[-1]
        )
        for peer, layout, setting in zip(self.peers, layouts, choice.settings, strict=True):
            self.ranks[peer.member.token] = layout.ranks
            assignment = Assignment(
                layout=layout,
                address=choice.address,
                port=self.store_socket.getsockname()[1],
                interface=setting.interface,
                variables=setting.variables,
                run_id=run_id,
                networks=verdicts,
                lead=lead,
                reports_lost_lead=peer.member is reports_lost_lead,
            )
            peer.link.send("plan", assignment=assignment)

    async def _choose_network(
        self, members: Sequence[Member]
    ) -> tuple[network.NetworkChoice, list[network.Network]]:
        networks = network.candidates(members, None)
        if network.is_tied(networks):
            networks = network.candidates(members, await in_thread(default_route_interface))
        strict = self._launch.task is not None
        tested = await self._test(networks, _PROBE_S[0])
        with contextlib.suppress(LaunchError):
            return network.choose(members, tested, strict), tested
        if any("dropped" in (each.problem or "") for each in tested):
            tested = await self._test(networks, _PROBE_S[1])
        return network.choose(members, tested, strict), tested

    async def _test(
        self, networks: Sequence[network.Network], patience_s: float
    ) -> list[network.Network]:
        """Each node dials the lead and its next neighbour on every network."""
        ring = [peer for peer in self.peers if peer.member.port]
        ring.sort(key=lambda peer: (peer.member.node_rank or 0, peer.member.host))
        for position, peer in enumerate(ring):
            neighbour = ring[(position + 1) % len(ring)].member
            others = {m.token: m for m in (self._me, neighbour) if m.token != peer.member.token}
            targets = [
                (index, other.host, each.facing[token].address, other.port, token)
                for index, each in enumerate(networks)
                for token, other in others.items()
                if not each.problem
            ]
            peer.link.send("probe", targets=targets, patience_s=patience_s)
            self._testing[peer.member.token] = peer.member.host
        problems: dict[int, str] = {}
        while self._testing:
            problems = dict((await self._next()).get("failures", ())) | problems
        return [n._replace(problem=n.problem or problems.get(i)) for i, n in enumerate(networks)]


class _NobodyComes(LaunchError):
    """An error after which there is no use in waiting for late members."""
