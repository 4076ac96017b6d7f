"""Run the lead's side of the rendezvous: admit the members, and test their networks."""

import asyncio
import contextlib
import os
import socket
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ddplaunch import __version__
from ddplaunch.base import wire
from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError
from ddplaunch.base.ranges import compress_hosts
from ddplaunch.base.threads import in_thread
from ddplaunch.comms import protocol
from ddplaunch.comms.protocol import Admitted, GiveUp, Hello, KeepaliveOf, Lost, Probed, Refusal
from ddplaunch.comms.rendezvous import address_file, probe, sockets
from ddplaunch.comms.rendezvous.latecomers import Latecomers
from ddplaunch.comms.rendezvous.link import KeepaliveConnection, Link, LinkLost
from ddplaunch.comms.rendezvous.secret import FIX, is_proved, proof
from ddplaunch.comms.rendezvous.store_ports import StorePorts
from ddplaunch.detect.interfaces import default_route_interface
from ddplaunch.plan import network
from ddplaunch.plan.assign import NetworkVerdict, Site, plan_ranks
from ddplaunch.plan.members import Arrivals, Member, disagreement
from ddplaunch.plan.prepare import Setup
from ddplaunch.report.result import RunResult

NOTICE_S = 30
_SEND_END_S = 5
# The lead stays after an error, to tell late members. A scheduler's tasks are sure to come.
_LINGER_S, _TASKS_LINGER_S = 5, 30


class Gathered(NamedTuple):
    """What the lead holds for the whole run, once its members have met."""

    members: Sequence[Member]  # the lead first
    links: dict[str, Link]  # by member's token
    inbox: "asyncio.Queue[tuple[Member, object]]"  # all that they send from now on
    site: Site
    store: socket.socket  # its listener, on loopback
    warning: str | None

    async def end_all(self, result: RunResult, gone: Collection[str]) -> None:
        """Send the result to every agent but those that are `gone`, and wait for it to go out."""
        links = [link for token, link in self.links.items() if token not in gone]
        end = protocol.End(result.brief())
        for link in links:
            link.send(end)
        flushing = [asyncio.ensure_future(link.flush()) for link in links]
        await asyncio.wait(flushing, timeout=_SEND_END_S)


class _Arrived(NamedTuple):
    link: Link


class _LastCall(NamedTuple):
    """Enough members have come, and the others have had their time."""


class _NobodyComes(LaunchError):
    """An error after which there is no use in waiting for late members."""


class Server:
    def __init__(self, setup: Setup, me: Member, secret: str, say: Callable[[str], None]) -> None:
        self._launch, self._network, self._env = setup.launch, setup.options.network, setup.env
        self._setup, self._me, self._say = setup, me, say
        self._secret, self._turned_away = secret, ""
        self._addresses = [i.address for i in me.interfaces if network.is_routable(i.address)]
        self._arrivals = Arrivals(setup.launch)
        self._links: dict[str, Link] = {}
        self._inbox: asyncio.Queue[tuple[Member, object]] = asyncio.Queue()
        self._testing: dict[str, str] = {}  # hosts that owe their verdicts, by member's token
        self._refusal: Refusal | None = None
        self._keepalives: defaultdict[str, asyncio.Future[KeepaliveConnection]] = defaultdict(
            asyncio.Future
        )
        count, recovery = setup.launch.node_count, setup.options.recovery
        self._admits_late = setup.launch.admits_late
        is_elastic = setup.options.placement.min_nodes and self._admits_late
        self._needed = count.least if count and is_elastic else 0
        self._open_slots = setup.launch.size - 1  # Members beyond this count are admitted late.
        self._last_call: asyncio.TimerHandle | None = None
        self._latecomers: asyncio.Future[Latecomers] = asyncio.Future()
        self._met = protocol.Met(
            me.host, recovery.node_timeout, recovery.outlives_nodes, self._admits_late
        )

    async def run(self, listener: socket.socket | None, own_link: Link) -> Gathered | None:
        """Tell every member that all have met, or why not. `own_link` leads to the lead itself."""
        own_link.reader_task = asyncio.ensure_future(self._listen(self._me, own_link))
        with contextlib.ExitStack() as cleanup:
            if listener:
                server = await sockets.serve(listener, self._admit)
                cleanup.callback(lambda: None if self._latecomers.done() else server.close())
                cleanup.callback(asyncio.ensure_future(self._give_notice()).cancel)
                if self._launch.task and not self._launch.task.on_one_host:
                    cleanup.callback(asyncio.ensure_future(self._publish_address(listener)).cancel)
            try:
                await self._gather()
                return await self._settle()
            except LaunchError as error:
                self._refusal = Refusal(str(error), error.status)
                for link in self._links.values():
                    if link is not own_link:
                        link.send(self._refusal)
                if not isinstance(error, _NobodyComes):
                    linger_s = _TASKS_LINGER_S if self._launch.task else _LINGER_S
                    with ignoring(asyncio.TimeoutError):
                        await asyncio.wait_for(self._tell_latecomers(self._refusal), linger_s)
        own_link.send(self._refusal)
        return None

    async def _gather(self) -> None:
        while len(self._links) < self._launch.size:
            message = await self._next(gathering=True)
            if not self._needed or len(self._links) < self._needed:
                if isinstance(message, _LastCall):  # Somebody has left since the timer started.
                    self._open_slots, self._last_call = self._launch.size - len(self._links), None
            elif isinstance(message, _LastCall):
                return
            elif not self._last_call:
                loop = asyncio.get_running_loop()
                self._last_call = loop.call_later(self._network.last_call, self._end_last_call)

    def _end_last_call(self) -> None:
        self._open_slots = 0
        self._inbox.put_nowait((self._me, _LastCall()))

    async def _tell_latecomers(self, refusal: Refusal) -> None:
        while len(self._links) < self._launch.size:
            member, message = await self._inbox.get()
            if isinstance(message, _Arrived):
                self._links[member.token] = message.link
                message.link.send(refusal)
            elif isinstance(message, GiveUp):
                return

    async def _admit(self, link: Link) -> None:
        nonce = os.urandom(16).hex()
        link.send(protocol.Greeting(self._launch.identity, self._me.token, self._addresses, nonce))
        hello = await asyncio.wait_for(link.receive(), sockets.ANSWER_S)
        given = hello.proof if isinstance(hello, Hello | KeepaliveOf) else None
        if not is_proved(given, self._secret, nonce):
            link.send(protocol.Welcome(proof=""))
            if isinstance(hello, Hello) and not self._turned_away:
                self._turned_away = f"a caller with another secret was turned away. {FIX}"
                self._say(f"warning: {self._turned_away}")
        elif isinstance(hello, KeepaliveOf) and not self._keepalives[hello.token].done():
            self._keepalives[hello.token].set_result(link.into_keepalive())
        elif isinstance(hello, Hello) and (member := self._read_member(hello)):
            link.send(protocol.Welcome(proof(self._secret, hello.nonce)))
            if not self._launch.in_rank and not member.problem:
                awaited = self._keepalives[member.token]
                link.keepalive = await asyncio.wait_for(awaited, sockets.ANSWER_S)
            if self._open_slots <= 0 and self._admits_late:
                await self._admit_late(member, link)
            else:
                self._open_slots -= 1
                await self._listen(member, link)

    async def _admit_late(self, member: Member, link: Link) -> None:
        try:
            site = await (await asyncio.shield(self._latecomers)).admit(member, link)
        except LaunchError as error:
            link.send(Refusal(str(error), error.status))
            self._say(f"warning: {member.host} cannot join: {error}")
        else:
            self._links[member.token] = link
            link.send(self._met)
            await self._listen(member, link, Admitted(member, site))

    def _read_member(self, hello: Hello) -> Member | None:
        ours, theirs = __version__, hello.version
        if ours == theirs:  # Any two clones between releases have the same version.
            ours += f" (protocol {protocol.VERSION})"
            theirs += f" (protocol {hello.protocol})"
        if ours != theirs:
            problem = disagreement("ddplaunch", self._me.host, ours, hello.host, theirs)
            return self._me._replace(host=hello.host, token=hello.nonce, problem=problem)
        with ignoring(ValueError):
            if isinstance(member := wire.decode(hello.member), Member):
                return member
        return None

    async def _listen(self, member: Member, link: Link, arrival: Admitted | None = None) -> None:
        self._inbox.put_nowait((member, arrival or _Arrived(link)))
        try:
            while True:
                self._inbox.put_nowait((member, await link.receive()))
        except LinkLost as lost:
            self._inbox.put_nowait((member, Lost(lost.silent, await link.give_up())))

    async def _next(self, gathering: bool = False) -> object:
        member, message = await self._inbox.get()
        match message:
            case _Arrived(link):
                self._links[member.token] = link
                self._arrivals.add(member)
                if len(self._links) > (size := self._launch.size):
                    raise LaunchError(
                        f"{member.host} came to a launch that already has its {size} members. "
                        "Check --nnodes, and give each launch its own --rdzv-id."
                    )
            case Lost() if gathering and self._needed:
                del self._links[member.token]
                self._arrivals.remove(member)
                self._open_slots += 1
            case GiveUp() if gathering and 0 < self._needed <= len(self._links):
                self._end_last_call()
            case Lost():
                raise LaunchError(
                    f"{member.host} left during the rendezvous. See its log, then start again."
                )
            case _NobodyComes():
                raise message
            case GiveUp(after_s) if self._turned_away:
                raise _NobodyComes(
                    f"the rendezvous ended after {after_s:g} s, still waiting for "
                    f"{self._awaited()}; {self._turned_away}"
                )
            case GiveUp(after_s):
                raise _NobodyComes(
                    f"the rendezvous ended after {after_s:g} s, still waiting for "
                    f"{self._awaited()}. Check that they are running and can reach {self._me.host} "
                    f"({', '.join(self._addresses) or 'loopback'}), or raise --join-timeout."
                )
            case Probed():
                del self._testing[member.token]
        return message

    def _awaited(self) -> str:
        if len(self._links) < (self._needed or self._launch.size):
            return self._arrivals.missing(self._needed or self._launch.size)
        return f"{compress_hosts(self._testing.values()) or self._me.host} to test the networks"

    async def _give_notice(self) -> None:
        pause_s = NOTICE_S
        while True:
            await asyncio.sleep(pause_s)
            if not self._refusal:
                self._say(f"{self._me.host} is still waiting for {self._awaited()}")
            pause_s *= 2

    async def _publish_address(self, listener: socket.socket) -> None:
        await asyncio.sleep(address_file.DELAY_S)
        if len(self._links) == self._launch.size:
            return
        file = address_file.AddressFile(self._launch.identity, self._env)
        with file.left(port=listener.getsockname()[1], addresses=self._addresses):
            while "error" not in (content := await in_thread(file.read)):
                await asyncio.sleep(address_file.DELAY_S)
            await asyncio.sleep(address_file.READING_S)
        self._inbox.put_nowait((self._me, _NobodyComes(content["error"])))

    async def _settle(self) -> Gathered:
        members, self._open_slots = self._arrivals.members, 0
        plan_ranks(members)  # This is called for its errors, which all members must hear.
        networks: list[network.Network] = []
        if network.on_one_machine(members):
            choice = network.choose_on_one_machine(members)
        else:
            choice, networks = await self._choose_network(members)
        if choice.warning:
            self._say(f"warning: {choice.warning}")
        store = StorePorts(choice.address, self._network.port_range, self._me.host)
        store.admit(members, self._links.values())
        fresh_id = self._me.token[:12]
        site = Site(
            run_id=self._launch.allocation.run_id() or fresh_id,
            launch_id=self._network.rdzv_id if "rdzv_id" in self._network.sources else fresh_id,
            store_address=choice.address,
            store_port=store.port,
            interfaces={m.token: s for m, s in zip(members, choice.settings, strict=True)},
            networks=[
                NetworkVerdict(n.lead.name, n.lead.address, n.problem, bool(n.dial_failure))
                for n in networks
            ],
        )
        for link in self._links.values():
            link.send(self._met)
        if self._admits_late:
            self._latecomers.set_result(Latecomers(self._setup, members, site, store))
        return Gathered(members, self._links, self._inbox, site, store.listener, choice.warning)

    async def _choose_network(
        self, members: Sequence[Member]
    ) -> tuple[network.NetworkChoice, list[network.Network]]:
        networks = network.candidates(members, None)
        if network.is_tied(networks):
            networks = network.candidates(members, await in_thread(default_route_interface))
        strict = self._launch.task is not None
        tested = await self._test(networks, probe.PATIENCE_S[0])
        with ignoring(LaunchError):
            return network.choose(members, tested, strict), tested
        if any(each.dial_failure == "dropped" for each in tested):
            tested = await self._test(networks, probe.PATIENCE_S[1])
        return network.choose(members, tested, strict), tested

    async def _test(
        self, networks: Sequence[network.Network], patience_s: float
    ) -> list[network.Network]:
        for member, order in probe.plan_probes(self._arrivals.members, networks, patience_s):
            self._links[member.token].send(order)
            self._testing[member.token] = member.host
        failures: list[protocol.ProbeFailure] = []
        while self._testing:
            if isinstance(message := await self._next(), Probed):
                failures += message.failures
        return probe.with_verdicts(networks, failures)
