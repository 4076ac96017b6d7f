"""This module runs one attempt on one node."""

import asyncio
import functools
import math
import os
import shlex
import signal
import time
from collections.abc import Callable, Coroutine
from typing import Any

import psutil

from ddplaunch.agent.gpu_use import GpuSampler
from ddplaunch.agent.node_use import UseSampler
from ddplaunch.agent.output import Output, plan_routes
from ddplaunch.agent.progress import NodeProgress
from ddplaunch.agent.rank_exit import announces_abort
from ddplaunch.agent.rank_process import Rank, with_worker
from ddplaunch.agent.stopping import stop_rank
from ddplaunch.agent.supervisor import Supervisor
from ddplaunch.agent.time_account import TimeAccount
from ddplaunch.base import wire
from ddplaunch.base.processes import (
    INTERRUPT_SIGNALS,
    KILL_GRACE_S,
    WARNING_SIGNALS,
    WORKER_MODULE,
    disposition,
)
from ddplaunch.base.threads import in_thread
from ddplaunch.comms import preloading, protocol
from ddplaunch.comms.protocol import RankExit
from ddplaunch.comms.stacks import waits_for_peers, without_ours
from ddplaunch.detect.machine import gpu_name, listed_gpus
from ddplaunch.detect.torch_facts import DUMP_VARIABLES
from ddplaunch.plan.devices import RankDevice
from ddplaunch.plan.rank_config import CONFIG_VARIABLE, RankConfig, plan_configs, rank_variables
from ddplaunch.report.result import CutOff
from ddplaunch.report.usage import NodeUse

_OWN_COPY_S = 0.3  # for a scheduler's own copy of a signal to arrive, so that ranks get just one
_LEFTOVER_S = 0.3  # for multiprocessing's helpers to free shared memory after their rank ends
_NOTICE_S = _FLUSH_S = 1
_COMMAND_LENGTH = 100


class NodeAttempt:
    """One node's part of an attempt. It owns its ranks and timers, and is thrown away with them."""

    def __init__(
        self,
        start: protocol.Start,
        supervisor: Supervisor,
        send: Callable[[protocol.AttemptNews | NodeUse], None],
    ) -> None:
        """Start the ranks. `send` tells the lead how each one ends, and when nothing is left."""
        self.number, self.assignment, self.started_at = start.attempt, start.assignment, time.time()
        self.cut_off: list[CutOff] = []
        self._supervisor, self._send, self._console = supervisor, send, supervisor.console
        self._plan, self._setup = supervisor.plan, supervisor.plan.setup
        self._ranks: dict[int, Rank] = {}
        self._listeners: dict[int, Callable[[], bool]] = {}  # by pid, whether it still runs
        self._stopping = asyncio.Event()
        self._kill_at = math.inf
        self._termed = self._all_started = False
        self._teardown: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Future[None]] = set()
        self._progress = NodeProgress(self.number, send)
        sees_steps = self._setup.options.recovery.watch and self._plan.entry.kind != "program"
        self._account = TimeAccount(self.started_at, sees_steps)
        gpus = GpuSampler(self._setup.host, self._gpu_names())
        self._use = UseSampler(self.number, self._setup.host, self._account, gpus)
        supervisor.on_rank, supervisor.on_death = self._on_rank, self._on_helper_death
        self.done = asyncio.ensure_future(self._run())

    # These methods carry out the lead's orders.

    def send_stacks(self, order: protocol.SendStacks) -> None:
        async def look(rank: Rank) -> protocol.RankStack:
            stack = await with_worker(await rank.stack(order.has_failed), rank.pid)
            waits = waits_for_peers(stack.frames)
            return stack._replace(frames=without_ours(stack.frames), waits=waits)

        async def gather() -> None:
            shown = await asyncio.gather(*(look(r) for r in self._ranks.values() if r.is_busy))
            self._send(protocol.Stacks(self.number, order.request, shown))

        self._start(gather())

    def pass_signal(self, number: int) -> None:
        self._console.make_room()
        self._termed |= number == signal.SIGTERM
        if number in WARNING_SIGNALS:
            self._supervisor.warned = True
        elif all(rank.exited.is_set() for rank in self._ranks.values()):
            # Either torch is still loading, or only leftovers run. No script has anything to save.
            self.stop(False, KILL_GRACE_S)
        if self._ranks:
            self._start(self._relay(number))

    def stop(self, term: bool, patience_s: float) -> None:
        self._console.make_room()
        self._kill_at = min(self._kill_at, time.monotonic() + patience_s)
        if not self._stopping.is_set():
            self._stopping.set()
            self._termed |= term
            for rank in self._ranks.values():
                self._start(self._stop_rank(rank, term))

    def hear(self, news: protocol.Listening | protocol.AskRequeue, pid: int) -> None:
        """Take news from a rank, or from a process below one, through the control socket."""
        if isinstance(news, protocol.AskRequeue):
            self._send(protocol.WantsRequeue(self.number))
            return
        if chosen := [number for number in news.numbers if number in INTERRUPT_SIGNALS]:
            self._send(protocol.SavesOn(self.number, chosen))
        if pid and psutil.pid_exists(pid):
            self._listeners[pid] = psutil.Process(pid).is_running

    @property
    def progressed(self) -> bool:
        return self._progress.has_trained or not self._setup.options.recovery.watch

    @property
    def has_listeners(self) -> bool:
        return bool(self._listeners)

    def ignores(self, number: int) -> bool:
        """Tell whether every rank ignores this signal, and no process listens for it."""
        pids = [rank.pid for rank in self._ranks.values() if rank.pid]
        return not self._listeners and all(disposition(pid, number) == "ignored" for pid in pids)

    # These methods take the attempt from its start to its end.

    def _start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Future[None]":
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _run(self) -> None:
        try:
            await self._start_ranks()
        except (OSError, RuntimeError) as error:  # Files, terminals or threads have run out.
            self._fail(f"its agent could not start every rank ({error}); see `ulimit -a`")
        self._all_started = True
        is_program = self._plan.entry.kind == "program"
        watched = self._ranks.values() if self._setup.options.recovery.watch else ()
        watching = self._start(self._progress.watch(watched, is_program))
        sampling = self._start(self._sample_use())
        self._limit_teardown()
        for number in set(self.assignment.layout.ranks) - self._ranks.keys():
            self._send(protocol.RankEnded(self.number, RankExit(number, "stopped")))
        for rank in self._ranks.values():
            await rank.exited.wait()
            rank.close()
            if rank.killed_because:
                self.cut_off.append(CutOff(self._setup.host, [rank.number], rank.killed_because))
        watching.cancel()
        sampling.cancel()
        self._send(self._use.report())
        if self._teardown:
            self._teardown.cancel()
        try:
            if self._ranks:
                await self._end_leftovers()
        except OSError as error:  # The lead must still hear that we are done.
            self._console.say(f"warning: cannot look for leftovers on {self._setup.host}: {error}")
        for rank in self._ranks.values():
            rank.output.close()
        await self._console.flush(_FLUSH_S)  # The report must come after the ranks' output.
        self._send(protocol.Done(self.number, self.cut_off))

    def _gpu_names(self) -> list[str]:
        """Name the ranks' GPUs, and any other that the job holds on this node."""
        env, launch, names = self._setup.env, self._setup.launch, list[str]()
        for device in self._setup.local.devices:
            if device.gpu is not None:
                narrowed = dict([device.narrowed] if device.narrowed else [])
                names.append(gpu_name({**env, **narrowed}, device.gpu))
        if (
            launch.allocation.job_id
            and launch.whole_node
            and not self._setup.options.placement.pack
        ):
            names += listed_gpus(env.get("CUDA_VISIBLE_DEVICES", ""))
        return list(dict.fromkeys(names))

    async def _sample_use(self) -> None:
        def pids() -> dict[int, int]:
            return {number: rank.pid for number, rank in self._ranks.items() if rank.pid}

        if self._setup.options.recovery.watch:
            await self._use.run(pids, self._supervisor.preloader_pid, self._send)

    async def _start_ranks(self) -> None:
        supervisor, setup = self._supervisor, self._setup
        if self.number:
            supervisor.revive()
        elif not supervisor.alive:
            self._on_helper_death("preloader")
        waits = [asyncio.ensure_future(each.wait()) for each in (supervisor.loaded, self._stopping)]
        _, unfinished = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for wait in unfinished:
            wait.cancel()
        configs = plan_configs(setup, self.assignment, self.number, supervisor.control_socket)
        for config, device in zip(configs, setup.local.devices, strict=True):
            if self._stopping.is_set() or not supervisor.alive:
                return
            if not self._ranks:
                supervisor.start_store()
            self._start_rank(config, device)
            await asyncio.sleep(0)  # The preloader's answers must not back up.

    def _start_rank(self, config: RankConfig, device: RankDevice) -> None:
        setup, file = self._setup, None
        variables = rank_variables(setup, config, device, self.assignment)
        variables[CONFIG_VARIABLE] = wire.encode(config).decode().rstrip()
        if folder := self._plan.log_folder(self.assignment):
            path = folder / f"attempt-{self.number}" / f"rank-{config.rank}.log"
            file = self._console.open_file(path)
        output = Output(self._console, file, alone=config.world_size == 1)
        gpu = None if config.gpu is None else gpu_name({**setup.env, **variables}, config.gpu)
        rank = Rank(config.rank, output, self._on_news, gpu)
        if gpu and config.recovery.watch and setup.env.keys().isdisjoint(DUMP_VARIABLES):
            output.on_stderr = functools.partial(self._on_stderr, rank)
        routes = plan_routes(config, setup.options.logging, setup.options.startup.role)
        descriptors = [*output.open(routes), *rank.their_ends]
        self._ranks[config.rank] = rank
        arguments = self._plan.entry.for_rank(config.local_rank).arguments
        order = preloading.ForkRank(config.rank, variables, arguments, device.cpus)
        self._supervisor.order(order, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)

    async def _relay(self, number: int) -> None:
        """Pass a signal on through the preloader, which drops it if the whole step got it too."""
        await asyncio.sleep(
            _OWN_COPY_S if self._setup.launch.allocation.signals_every_process else 0
        )
        if not self.done.done():
            listeners = [pid for pid, runs in self._listeners.items() if runs()]
            self._supervisor.order(preloading.SignalRanks(number, listeners))

    async def _stop_rank(self, rank: Rank, term: bool) -> None:
        def culprit_is_gone() -> bool:
            return any(each.has_failed and each.exited.is_set() for each in self._ranks.values())

        await stop_rank(rank, term, self._supervisor.warned, lambda: self._kill_at, culprit_is_gone)

    async def _end_leftovers(self) -> None:
        """End the processes that the ranks left running.

        They get some time first, since they may be at work, as on a last copy of a checkpoint.
        """
        shutdown_s, began = self._setup.options.recovery.shutdown_timeout, time.monotonic()
        returned = all(rank.exit and rank.exit.kind == "returned" for rank in self._ranks.values())
        wraps_python = self._plan.entry.kind == "program"

        def may_live(pid: int) -> bool:
            now = time.monotonic()
            saves = wraps_python and self._termed and disposition(pid, signal.SIGTERM) == "caught"
            has_time = saves or (returned and not self._stopping.is_set())
            return now < began + _LEFTOVER_S or (
                has_time and now < min(began + shutdown_s, self._kill_at)
            )

        ending = asyncio.ensure_future(in_thread(lambda: self._supervisor.end_leftovers(may_live)))
        if not (await asyncio.wait([ending], timeout=_NOTICE_S))[0]:
            self._console.say(
                f"waiting up to {shutdown_s:g} s for what the ranks left running on "
                f"{self._setup.host} (--shutdown-timeout)"
            )
        for command in await ending:
            is_fork = WORKER_MODULE in command
            if returned or not is_fork:  # A dead rank's DataLoader workers are not worth a report.
                text = self._plan.entry.target if is_fork else shlex.join(command)
                text = " ".join(text.split())[:_COMMAND_LENGTH]
                why = f"it still ran {time.monotonic() - began:.1f} s after the ranks had ended"
                self.cut_off.append(CutOff(self._setup.host, [], why, text))

    # These methods handle news from the ranks and the helpers.

    def _on_news(self, rank: Rank, news: object) -> None:
        match news:
            case RankExit():
                self._send(protocol.RankEnded(self.number, news))
            case protocol.ProgressSample():
                self._progress.hear(rank.number, news)
                self._account.hear(rank.number, news, time.time())
            case protocol.Observation():
                self._send(protocol.Observed(self.number, rank.number, news))
            case protocol.RemoveOnSuccess():
                self._supervisor.for_resuming.append(news)
            case protocol.Leaving():
                self._limit_teardown()
            case protocol.RankWarning(text):
                self._console.say(f"warning: {text}")

    def _on_stderr(self, rank: Rank, lines: bytes) -> None:
        if b"Aborting" in lines and announces_abort(lines.decode(errors="replace")):
            self._start(rank.foresee_abort())

    def _on_rank(self, news: preloading.Forked | preloading.Exited) -> None:
        assert news.rank is not None
        if isinstance(news, preloading.Forked):
            self._ranks[news.rank].started(news.pid)
        else:
            self._use.rank_ended(news.rank, news.cpu_s, news.highest_bytes)
            self._ranks[news.rank].died(news.code)
            self._limit_teardown()

    def _limit_teardown(self) -> None:
        """Start the time limit on teardown once the node's last rank has reached it.

        Under NCCL, a rank's teardown waits for the other ranks of its node.
        """
        if (
            not self._teardown
            and self._all_started
            and not any(rank.is_busy for rank in self._ranks.values())
        ):
            limit_s = max(1, self._setup.options.recovery.shutdown_timeout)
            self._teardown = asyncio.get_running_loop().call_later(
                limit_s, self._end_teardown, limit_s
            )

    def _end_teardown(self, limit_s: float) -> None:
        for rank in filter(lambda rank: rank.in_teardown, self._ranks.values()):
            rank.kill(f"its teardown took over {limit_s:g} s (--shutdown-timeout)")

    def _on_helper_death(self, helper: str) -> None:
        # After the attempt, a helper's death matters only on the node that has the store.
        if not self.done.done() or self._supervisor.store_socket:
            self._fail(f"its {helper} died")
        if not self._supervisor.alive:
            for rank in self._ranks.values():
                rank.kill()
                rank.died(-signal.SIGKILL)

    def _fail(self, how: str) -> None:
        self._send(protocol.HelperFailed(self.number, how))
