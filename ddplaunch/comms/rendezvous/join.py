"""Join the rendezvous, as its lead or not. Agents and init() share this code."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from ddplaunch.base.errors import LaunchError
from ddplaunch.base.processes import allow_many_files
from ddplaunch.base.threads import in_thread
from ddplaunch.comms.protocol import GiveUp, Greeting, Met
from ddplaunch.comms.rendezvous import address_file, member, sockets
from ddplaunch.comms.rendezvous.find_lead import Search
from ddplaunch.comms.rendezvous.link import Link
from ddplaunch.comms.rendezvous.secret import secret_of
from ddplaunch.comms.rendezvous.server import NOTICE_S, Gathered, Server
from ddplaunch.detect.interfaces import resolve
from ddplaunch.plan.members import Member
from ddplaunch.plan.network import is_loopback
from ddplaunch.plan.prepare import Setup

_FINAL_ANSWER_S = 1  # for the lead to say who is missing
_BRIEF_S = 8  # for a member that has nothing to wait for, and only brings or seeks an error


class Meeting(NamedTuple):
    link: Link  # on which the lead's first order comes next
    met: Met
    gathered: Gathered | None  # in the lead alone


async def attend(
    setup: Setup, me: Member, say: Callable[[str], None], may_lead: bool = True
) -> Meeting:
    """Take part in the rendezvous. Return or raise within the join timeout.

    One that joins again after losing the lead may not lead, or there could be two leads.
    """
    return await _Attendee(setup, me, say, may_lead).attend()


class _Attendee:
    def __init__(
        self, setup: Setup, me: Member, say: Callable[[str], None], may_lead: bool
    ) -> None:
        launch, env, self._may_lead = setup.launch, setup.env, may_lead
        self._setup, self._me, self._say = setup, me, say
        self._launch, self._network, self._env = launch, setup.options.network, env
        self._search = Search(launch, env, me) if launch.size > 1 else None
        self._link: Link | None = None
        self._secret = ""
        self._cleanup = contextlib.ExitStack()

    async def attend(self) -> Meeting:
        timeout_s = self._network.join_timeout
        if self._me.problem:
            timeout_s = min(timeout_s, _BRIEF_S)
        with self._cleanup:
            meeting = self._start(self._meet())
            if self._search and not self._launch.local_rank:
                self._start(self._give_notice(self._search))
            await asyncio.wait([meeting], timeout=timeout_s)
            if self._link and not meeting.done():
                self._link.send(GiveUp(timeout_s))
                await asyncio.wait([meeting], timeout=_FINAL_ANSWER_S)
            if meeting.done():
                result: Meeting = meeting.result()
                return result
        why = "the lead stopped answering. See its log, or raise --join-timeout."
        if self._search and not self._link:
            why = self._search.progress()
        raise LaunchError(self._me.problem or f"the rendezvous ended after {timeout_s:g} s: {why}")

    def _start(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        task = asyncio.ensure_future(work)
        self._cleanup.callback(task.cancel)
        return task

    async def _give_notice(self, search: Search) -> None:
        await asyncio.sleep(NOTICE_S)
        if not self._link:
            self._say(f"still trying: {search.progress()}")

    async def _meet(self) -> Meeting:
        launch, task = self._launch, self._launch.task
        if not self._search:
            return await self._lead(None)
        self._secret = await in_thread(lambda: secret_of(launch, self._env))
        if (choice := self._me.address_choice) and not (task and task.on_one_host):
            resolved = await in_thread(lambda: resolve(choice.value))
            self._me = self._me._replace(address_resolved=resolved)
        if not self._may_lead:
            found = await self._search.find()
            self._me = await in_thread(lambda: member.describe_member(self._setup))  # Links are up.
            return await self._follow(found, "")
        if not task:
            return await self._meet_at_endpoint(self._search)
        address = "127.0.0.1" if task.on_one_host else ""
        if not task.leads:
            return await self._follow(await self._search.find(self._me.address_resolved), address)
        listener = sockets.listen(address, launch.ports)
        if listener is None:
            error = sockets.no_free_port(self._me.host, launch.ports)
            with address_file.AddressFile(launch.identity, self._env).left(error=str(error)):
                await asyncio.sleep(_BRIEF_S)
            raise error
        if launch.port_source and listener.getsockname()[1] != launch.ports[0]:
            self._say(f"warning: {self._port_is_taken()} The nodes meet on another.")
        return await self._lead(listener)

    def _port_is_taken(self) -> str:
        launch = self._launch
        return f"port {launch.ports[0]} (from {launch.port_source}) is taken on {self._me.host}."

    async def _meet_at_endpoint(self, search: Search) -> Meeting:
        """Lead if this process holds the endpoint, whatever its node rank, and else follow."""
        launch, name = self._launch, self._launch.lead_host or ""
        addresses = await in_thread(lambda: resolve(name))
        own = {address for each in self._me.interfaces for address in each.addresses}
        is_here = name == self._me.host or any(a in own or is_loopback(a) for a in addresses)
        # A host's own name often resolves to loopback too, and yet others will come.
        address = name if name in addresses and is_loopback(name) else ""
        address = "127.0.0.1" if name == "localhost" else address
        is_first = (launch.node_rank if launch.whole_node else launch.rank) == 0
        listener = sockets.listen(address, launch.ports) if is_here or is_first else None
        if listener and is_here:
            return await self._lead(listener)
        finding = self._start(search.find())
        if listener:  # The endpoint may be forwarded to us, or may be another host's after all.
            leading = self._start(self._lead(listener))
            await asyncio.wait([leading, finding], return_when=asyncio.FIRST_COMPLETED)
            if leading.done():
                return await leading  # type: ignore[no-any-return]
            leading.cancel()
        elif is_here and not (await asyncio.wait([finding], timeout=_BRIEF_S))[0]:
            with sockets.listen_anywhere(address, self._network.port_range, name) as free:
                fix = f"Give every host another, such as {free.getsockname()[1]}."
            raise LaunchError(f"{self._port_is_taken()} {fix}")
        return await self._follow(await finding, address)

    async def _lead(self, listener: socket.socket | None) -> Meeting:
        if listener:
            allow_many_files()
        routes = {each.address: each.address for each in self._me.interfaces}
        me = self._me._replace(routes=routes, port=listener.getsockname()[1] if listener else None)
        ours, theirs = [await Link.over(end) for end in socket.socketpair()]
        self._link = ours
        leading = Server(self._setup, me, self._secret, self._say).run(listener, theirs)
        waiting = member.await_meeting(ours, me.host, self._launch.identity)
        gathered, met = await asyncio.gather(leading, waiting)
        return Meeting(ours, met, gathered)

    async def _follow(self, found: tuple[Link, Greeting], address: str) -> Meeting:
        (link, greeting), me, identity = found, self._me, self._launch.identity

        async def greet(visitor: Link) -> None:
            visitor.send(Greeting(identity, me.token))

        if not self._launch.local_rank and not address:  # One member tests for its whole node.
            try:
                listener = sockets.listen_anywhere("", self._network.port_range, me.host)
            except LaunchError as error:
                me = me._replace(problem=str(error))
            else:
                me = me._replace(port=listener.getsockname()[1])
                self._cleanup.callback((await sockets.serve(listener, greet)).close)
        try:
            await member.introduce(link, greeting, me, self._secret)
        except member.OtherSecret as error:
            if self._launch.task:  # The lead believes only the address file, which is the user's.
                await asyncio.sleep(2 * address_file.DELAY_S)
                file, text = address_file.AddressFile(identity, self._env), str(error)
                await in_thread(lambda: file.answer(text))
            raise
        self._link = link
        if not self._launch.in_rank and not me.problem:
            await member.attach_keepalive(link, me, self._secret, identity)
        return Meeting(link, await member.await_meeting(link, me.host, identity), None)
