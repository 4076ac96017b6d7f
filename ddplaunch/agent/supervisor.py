"""The processes under one agent: the preloader, the store and the ranks."""

import asyncio
import contextlib
import json
import os
import signal
import socket
from collections.abc import Mapping
from typing import Any, BinaryIO

from ddplaunch.agent.output import Output, Route, plan_routes
from ddplaunch.agent.preloader_client import Preloader
from ddplaunch.agent.rank_exit import RankExit
from ddplaunch.agent.rank_process import Rank
from ddplaunch.agent.setup import Setup
from ddplaunch.console import Console
from ddplaunch.plan.devices import RankDevice
from ddplaunch.plan.rank_config import (
    CONFIG_VARIABLE,
    Assignment,
    RankConfig,
    plan_configs,
    rank_variables,
)
from ddplaunch.processes import STORE, WARNING_SIGNALS, adopt_orphans, end_descendants
from ddplaunch.rendezvous.link import Link, in_thread

KILL_GRACE_S = 2
_LEFTOVER_GRACE_S = 0.3  # multiprocessing's helpers free shared memory once their rank is gone


class Supervisor:
    def __init__(self, setup: Setup, preloader: Preloader, console: Console) -> None:
        self.ranks: dict[int, Rank] = {}
        self.warned: int | None = None  # the last warning signal, for ranks that listen only later
        self._setup, self._preloader, self._console = setup, preloader, console
        self._lead: Link | None = None
        self._store_pid: int | None = None
        self._ready = asyncio.Event()
        self._broken: str | None = None
        self._stopping = False
        self._unparsed = b""
        self._tasks: set[asyncio.Future[None]] = set()
        self.attempt: asyncio.Future[None] = asyncio.ensure_future(asyncio.sleep(0))
        self._kill_timer: asyncio.TimerHandle | None = None
        self._own_output = Output(console)
        self._own_output.follow(preloader.output, 2, Route())
        asyncio.get_running_loop().add_reader(preloader.channel, self._read_answers)
        preloader.order("preload", modules=setup.start.preload)
        adopt_orphans()

    def begin(
        self, lead: Link, assignment: Assignment, store: socket.socket | None, attempt: int
    ) -> None:
        """Run one attempt, and tell the lead how each rank ends and when all are gone."""
        self._lead, self._stopping, self.ranks = lead, False, {}
        self.attempt = asyncio.ensure_future(self._run(lead, assignment, store, attempt))

    async def _run(
        self, lead: Link, assignment: Assignment, store: socket.socket | None, attempt: int
    ) -> None:
        setup = self._setup
        await self._ready.wait()
        if self._broken:
            lead.send("broken", how=self._broken)
        elif not self._stopping:
            if store and setup.start.group == "none":
                store.close()  # the script's own first rank will listen there
            elif store:
                self._preloader.order("store", [store.fileno()], debug=setup.options.debug)
            configs = plan_configs(assignment, setup.local, setup.options, attempt)
            try:
                for config, device in zip(configs, setup.local.devices, strict=True):
                    if not self._stopping and not self._broken:
                        self._start_rank(lead, config, device, assignment)
                    await asyncio.sleep(0)  # the preloader's answers must not back up
            except (OSError, RuntimeError) as error:  # no more files, terminals or threads
                self._break(f"its agent could not start every rank ({error}); see `ulimit -a`")
        for rank in self.ranks.values():
            await rank.exited.wait()
            if rank.overdue:
                self._console.say(
                    f"warning: rank {rank.number} on {setup.host} was killed, as its teardown "
                    f"took over {setup.options.shutdown_timeout:g} s (--shutdown-timeout)"
                )
        if self._kill_timer:
            self._kill_timer.cancel()
        self._kill_timer = None
        await in_thread(self._sweep)
        for rank in self.ranks.values():
            rank.close()
        lead.send("idle")

    def _sweep(self) -> None:
        end_descendants(self._preloader.pid, lambda pid: pid == self._store_pid, _LEFTOVER_GRACE_S)
        if self._broken:
            # Its orphans are ours now. Our session holds what a shell started before `exec`.
            end_descendants(os.getpid(), lambda pid: os.getsid(pid) == os.getsid(0))
        for rank in self.ranks.values():
            rank.output.finish()

    def _start_rank(
        self, lead: Link, config: RankConfig, device: RankDevice, assignment: Assignment
    ) -> None:
        setup, options = self._setup, self._setup.options
        variables = rank_variables(config, device, assignment, options, setup.env)
        if setup.start.group == "none":
            variables["TORCHELASTIC_USE_AGENT_STORE"] = "False"
        else:
            variables[CONFIG_VARIABLE] = json.dumps(config)
        output = Output(self._console, self._open_log(config, assignment), config.world_size == 1)

        def on_ending(ending: RankExit) -> None:
            lead.send("ending", ending=ending)
            if ending.kind != "exit" and ending.detail:
                output.log(ending.detail)

        rank = Rank(config.rank, output, options.shutdown_timeout, on_ending, self._on_record)
        descriptors = [*output.open(plan_routes(config, options)), *rank.pipes]
        self.ranks[config.rank] = rank
        self._preloader.order(
            "rank",
            descriptors,
            rank=config.rank,
            variables=variables,
            entry=setup.entry,
            method=setup.start.method,
            group=setup.start.group,
            expected=setup.start.group_expected,
        )
        for descriptor in descriptors:
            os.close(descriptor)

    def _open_log(self, config: RankConfig, assignment: Assignment) -> BinaryIO | None:
        if folder := self._setup.log_folder(assignment):
            path = folder / f"attempt-{config.restart_count}" / f"rank-{config.rank}.log"
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                return open(path, "ab", buffering=0)
            except OSError as error:
                self._console.say(f"warning: cannot write {path}: {error.strerror}")
        return None

    def _on_record(self, rank: Rank, record: Mapping[str, Any]) -> None:
        if record["kind"] == "listening" and self.warned:
            rank.signal(self.warned, whole_group=False)
        elif record["kind"] == "requeue" and self._lead:
            self._lead.send("requeue")

    def _read_answers(self) -> None:
        data = b""
        with contextlib.suppress(OSError):
            data = self._preloader.channel.recv(1 << 16)
        if not data:
            asyncio.get_running_loop().remove_reader(self._preloader.channel)
            self._break("its preloader died")
            self._ready.set()
            for rank in self.ranks.values():
                rank.end(signal.SIGKILL)
                self._on_exit(rank, -signal.SIGKILL)
        *lines, self._unparsed = (self._unparsed + data).split(b"\n")
        for kind, number, value in map(json.loads, lines):
            if kind == "ready":
                self._ready.set()
            elif number != STORE and kind == "started":
                self.ranks[number].started(value)
            elif number != STORE:
                self._on_exit(self.ranks[number], value)
            elif kind == "started":
                self._store_pid = value
            elif value == self._store_pid:
                self._store_pid = None
                self._break("its store died")

    def _on_exit(self, rank: Rank, code: int) -> None:
        if not rank.exited.is_set():
            task = asyncio.ensure_future(rank.died(code))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def _break(self, how: str) -> None:
        self._broken = self._broken or how
        if self._lead:
            self._lead.send("broken", how=how)

    def stop(self, grace_s: float = KILL_GRACE_S) -> None:
        self._stopping = True
        for rank in self.ranks.values():
            # A rank that has failed is running its exit handlers, which TERM would cut short.
            rank.end(signal.SIGTERM if rank.ending is None else 0)
        if self._kill_timer:
            self._kill_timer.cancel()
        self._kill_timer = asyncio.get_running_loop().call_later(grace_s, self._kill)
        self._ready.set()

    def _kill(self) -> None:
        for rank in self.ranks.values():
            rank.end(signal.SIGKILL)

    def relay(self, number: int) -> None:
        """The preloader passes a signal on only if it did not get it too, as in a whole step."""
        if number in WARNING_SIGNALS:
            self.warned = number
        elif not self.ranks:  # torch is still loading, and no script has anything to save
            self.stop()
        if self.ranks:
            self._preloader.order("signal", number=number)

    async def drop_store(self) -> None:
        """Old keys must not reach the next attempt."""
        self._store_pid = None
        await in_thread(lambda: end_descendants(self._preloader.pid))

    def dismiss(self) -> None:
        asyncio.get_running_loop().remove_reader(self._preloader.channel)
        if not self.attempt.done():
            end_descendants(self._preloader.pid)
        # Both at once: each takes a while to give up its memory.
        with contextlib.suppress(ProcessLookupError):
            if self._store_pid:
                os.kill(self._store_pid, signal.SIGKILL)
        self._preloader.kill()
        with contextlib.suppress(ChildProcessError):
            if self._store_pid:
                os.waitpid(self._store_pid, 0)
        self._own_output.finish()
