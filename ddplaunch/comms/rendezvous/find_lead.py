"""Find the lead: try its ports on every address known for it, all at once."""

import asyncio
import functools
import time
from collections.abc import Iterable, Mapping

from ddplaunch.base.errors import LaunchError
from ddplaunch.base.processes import LEAD_VARIABLE
from ddplaunch.base.threads import in_thread
from ddplaunch.comms.protocol import Greeting
from ddplaunch.comms.rendezvous import address_file
from ddplaunch.comms.rendezvous.link import Link
from ddplaunch.comms.rendezvous.sockets import NoAnswer, await_greeting, connect
from ddplaunch.detect.interfaces import resolve
from ddplaunch.plan.members import Member
from ddplaunch.plan.network import is_routable
from ddplaunch.plan.shape import Launch

_CONNECT_S, _RESOLVE_S = 2, 5
_GIVE_UP_S = 8  # the lead is known to listen, and every address has failed for this long


class Search:
    def __init__(self, launch: Launch, env: Mapping[str, str], me: Member) -> None:
        self._launch, self._env, self._me = launch, env, me
        self._found: asyncio.Queue[tuple[Link, Greeting] | BaseException] = asyncio.Queue()
        self._tasks: list[asyncio.Task[None]] = []
        self._addresses: list[str] = []
        self._failures: dict[tuple[str, int], NoAnswer] = {}
        self._answered: set[tuple[str, int]] = set()  # The lead may be too busy to greet us yet.
        self._port = launch.ports[0]
        # The lead may have one of our addresses too, as on a container bridge.
        self._own = {each.address for each in me.interfaces}

    async def find(self, chosen: Iterable[str] = ()) -> tuple[Link, Greeting]:
        """Return a link to the lead, and its greeting. `chosen` are MASTER_ADDR's addresses."""
        task = self._launch.task
        if task and (task.on_one_host or self._me.host == self._launch.lead_host):
            self._add(["127.0.0.1"])
            sources = [self._by_address_file()]
        elif task:
            self._add(filter(is_routable, chosen))
            if not task.hosts:  # The lead may be on this host.
                self._add(["127.0.0.1"])
            sources = [self._by_scheduler(), self._by_address_file()]
        else:
            self._add(set(self._env.get(LEAD_VARIABLE, "").split()) - self._own)
            sources = [self._by_endpoint()]
        self._tasks += map(asyncio.ensure_future, sources)
        try:
            found = await self._found.get()
        finally:
            for running in self._tasks:
                running.cancel()
        if isinstance(found, BaseException):
            raise found
        return found

    def progress(self) -> str:
        """Describe what keeps this member from reaching the lead, and the fix."""
        lead = self._launch.lead_host or "the host of rank 0"
        tried = [
            f"{each} port {self._port} {self._failure(each) or 'does not greet us'}"
            for each in [a for a in self._addresses if a not in self._own] or self._addresses
        ]
        return (
            f"{self._me.host} cannot reach the lead, {lead}: "
            f"{'; '.join(tried) or 'its name does not resolve'}. "
            f"{self._launch.allocation.advice.find_lead}Check that ddplaunch runs on "
            f"{lead}; behind a firewall, give its open ports with --port-range."
        )

    def _failure(self, address: str) -> NoAnswer | None:
        return self._failures.get((address, self._port))

    def _add(self, addresses: Iterable[str]) -> None:
        for address in addresses:
            if address not in self._addresses:
                self._addresses.append(address)
                self._tasks.append(asyncio.ensure_future(self._dial_all(address)))

    async def _dial_all(self, address: str) -> None:
        """Dial every port. The lead nearly always has the first, so try the rest later and less."""
        for position, port in enumerate(dict.fromkeys(self._launch.ports)):
            pause_s, longest_s = (0.3, 2) if position else (0.02, 0.5)
            self._tasks.append(asyncio.ensure_future(self._dial(address, port, pause_s, longest_s)))
            await asyncio.sleep(0.1)

    async def _dial(self, address: str, port: int, pause_s: float, longest_s: float) -> None:
        while True:
            try:
                link = await connect(address, port, _CONNECT_S)
                self._answered.add((address, port))
                greeting = await await_greeting(link, self._launch.identity)
            except NoAnswer as reason:
                self._failures[address, port] = reason
                self._answered.discard((address, port))
            else:
                self._failures.pop((address, port), None)
                if greeting.addresses is not None and greeting.token != self._me.token:
                    self._found.put_nowait((link, greeting))
                    return
                link.close()
            await asyncio.sleep(pause_s)
            pause_s = min(longest_s, pause_s * 1.3)

    async def _by_endpoint(self) -> None:
        while True:  # A pod's name appears only when the pod does, and may first be an old pod's.
            self._add(await in_thread(lambda: resolve(self._launch.lead_host or "")))
            await asyncio.sleep(_RESOLVE_S if self._addresses else 1)

    async def _by_name(self, name: str | None) -> list[str]:
        found = await in_thread(lambda: resolve(name)) if name else []
        self._add(addresses := list(filter(is_routable, found)))
        return addresses

    async def _by_scheduler(self) -> None:
        addresses = await self._by_name(self._launch.lead_host)
        if named := set(addresses) - self._own:
            await asyncio.sleep(_CONNECT_S + address_file.DELAY_S)
            failures = filter(None, map(self._failure, named))
            if self._answered or any(failure.reason == "refused" for failure in failures):
                return  # The lead is only late, so not every node need ask the scheduler.
        allocation, task = self._launch.allocation, self._launch.task
        for name in allocation.lead_names:
            await self._by_name(name)
        if task and task.hosts:
            lead = next(iter(task.hosts))
            await self._by_name(await in_thread(lambda: allocation.job.node_address(lead)))

    async def _by_address_file(self) -> None:
        file = address_file.AddressFile(self._launch.identity, self._env)
        last_viable_at = time.monotonic()
        # The content is kept, so that a lead that has come and gone is not waited for.
        content: address_file.Content = {}
        while "error" not in content:
            await asyncio.sleep(address_file.DELAY_S / 2)
            content |= await in_thread(file.read)
            self._port = content.get("port", self._port)
            self._add(addresses := content.get("addresses", []))
            targets = {(address, self._port) for address in addresses}
            if not targets or not targets <= self._failures.keys() - self._answered:
                last_viable_at = time.monotonic()
            if time.monotonic() - last_viable_at > _GIVE_UP_S:
                content.setdefault("error", self.progress())
                await in_thread(functools.partial(file.answer, content["error"]))
        self._found.put_nowait(LaunchError(content["error"]))
