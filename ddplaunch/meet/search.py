"""Find the lead: try its ports on every address known for it, all at once."""

import asyncio
import time
from collections.abc import Iterable, Mapping

from ddplaunch.detect.network import resolve
from ddplaunch.errors import LaunchError
from ddplaunch.meet import note
from ddplaunch.meet.door import NoAnswer, knock
from ddplaunch.meet.link import Link, Message, in_thread
from ddplaunch.plan.launch import Launch
from ddplaunch.plan.network import is_routable

_CONNECT_S = 2
_HOPELESS_S = 8  # the lead is known to listen, and every address has failed for this long


class Search:
    def __init__(self, launch: Launch, env: Mapping[str, str], host: str, token: str) -> None:
        self._launch, self._env, self._host, self._token = launch, env, host, token
        self._found: asyncio.Queue[tuple[Link, Message] | BaseException] = asyncio.Queue()
        self._dialling: dict[tuple[str, int], asyncio.Task[None]] = {}
        self._failures: dict[tuple[str, int], str] = {}
        self._port = launch.ports[0]

    async def find(self) -> tuple[Link, Message]:
        task = self._launch.task
        if task and self._host == task.hosts[0]:
            sources = [self._add(["127.0.0.1"])]
        elif task:
            sources = [self._by_name(), self._by_srun(task.srun_address), self._by_note()]
        else:
            sources = [self._by_name()]
        tasks = [asyncio.ensure_future(source) for source in sources]
        try:
            found = await self._found.get()
        finally:
            for running in (*tasks, *self._dialling.values()):
                running.cancel()
        if isinstance(found, BaseException):
            raise found
        return found

    def progress(self) -> str:
        """What stands between this member and the lead, and the fix."""
        lead = self._launch.lead_host
        tried = [
            f"{address} port {port} {self._failures.get((address, port), 'does not greet us')}"
            for address, port in self._dialling
            if port == self._port
        ]
        return (
            f"{self._host} cannot reach the lead, {lead}: "
            f"{'; '.join(tried) or 'its name does not resolve'}. Check that ddplaunch runs on "
            f"{lead}; behind a firewall, give its open ports with --port-range."
        )

    async def _add(self, addresses: Iterable[str]) -> None:
        for address in addresses:
            for position, port in enumerate(self._launch.ports):
                if (address, port) not in self._dialling:
                    dial = self._dial(address, port, position)
                    self._dialling[address, port] = asyncio.ensure_future(dial)

    async def _dial(self, address: str, port: int, position: int) -> None:
        # The lead nearly always has the first port, so the later ones are tried less often.
        await asyncio.sleep(0.1 * position)
        pause_s, longest_s = (0.02, 0.5) if position == 0 else (0.3, 2)
        while True:
            try:
                link, greeting = await knock(address, port, self._launch.identity, _CONNECT_S)
            except NoAnswer as reason:
                self._failures[address, port] = str(reason)
            else:
                self._failures.pop((address, port), None)
                if "addresses" in greeting and greeting.get("token") != self._token:
                    self._found.put_nowait((link, greeting))
                    return
                link.close()
            await asyncio.sleep(pause_s)
            pause_s = min(longest_s, pause_s * 1.3)

    async def _by_name(self) -> None:
        name = self._launch.lead_host or ""
        while True:
            addresses = await in_thread(lambda: resolve(name))
            if self._launch.task:
                addresses = list(filter(is_routable, addresses)) or await in_thread(self._node_addr)
            await self._add(addresses)
            if addresses or self._launch.task:
                return
            await asyncio.sleep(1)  # a pod's name appears only when the pod does

    def _node_addr(self) -> list[str]:
        from ddplaunch import slurm

        records = slurm.show("node", self._launch.lead_host or "", self._env)
        names = [record["NodeAddr"] for record in records if "NodeAddr" in record]
        return [address for name in names for address in resolve(name) if is_routable(address)]

    async def _by_srun(self, address: str | None) -> None:
        """A batch script's srun runs on the job's first node, which is often the lead."""
        await asyncio.sleep(note.DELAY_S)
        if address and not self._dialling:
            await self._add(filter(is_routable, await in_thread(lambda: resolve(address))))

    async def _by_note(self) -> None:
        lead_note = note.Note(self._launch.identity, self._env)
        hopeful_at = time.monotonic()
        while True:
            await asyncio.sleep(note.DELAY_S / 2)
            content = await in_thread(lead_note.read)
            self._port = content.get("port", self._port)
            addresses = content.get("addresses", [])
            await self._add(addresses)
            if not addresses or any((each, self._port) not in self._failures for each in addresses):
                hopeful_at = time.monotonic()
            if time.monotonic() - hopeful_at > _HOPELESS_S:
                content["error"] = self.progress()
                await in_thread(lambda: lead_note.answer(self.progress()))
            if "error" in content:
                self._found.put_nowait(LaunchError(content["error"]))
                return
