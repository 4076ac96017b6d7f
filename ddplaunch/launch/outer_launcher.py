"""This module is the outer launcher, which runs outside the agents, as in a batch script.

It passes signals to the agents, joins their lines of output, and reports the result last.
"""

import asyncio
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO

from ddplaunch.agent.finish import Finish
from ddplaunch.agent.signals import Signals
from ddplaunch.agent.time_limit import Clock
from ddplaunch.base.debug import ignoring
from ddplaunch.base.options import Options
from ddplaunch.base.processes import WARNING_SIGNALS, exit_status, signal_name
from ddplaunch.base.threads import in_thread
from ddplaunch.comms import control, framing
from ddplaunch.comms.console import Console
from ddplaunch.launch.debugger_prompt import DebuggerPrompt
from ddplaunch.plan.shape import Launch
from ddplaunch.report.result import Failure, NodesLost, Observer, RunResult
from ddplaunch.schedulers.interface import Starter

_AFTER_RESULT_S = 6  # Without a limit, srun would wait for a lost node until Slurm gives it up.
_AFTER_LOSS_S = 1.5  # After a loss srun is sure to wait, so this is only for the last output.
_GATHER_S, _DROP_S = 2, 10
_TICK_S, _RETRY_S = 0.25, 2


class _Losses:
    """The lost nodes, which are dropped in batches because some Slurms shrink a job only once."""

    def __init__(self, drop: Callable[[Sequence[str]], None]) -> None:
        self.tasks: set[int] = set()
        self._drop, self._hosts = drop, list[str]()
        self._timer: asyncio.TimerHandle | None = None
        self._dropping: asyncio.Future[None] | None = None

    def take(self, news: NodesLost) -> None:
        self.tasks.update(news.tasks)
        self._hosts += news.hosts
        if self._timer:
            self._timer.cancel()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_GATHER_S, self._drop_now) if news.run_goes_on else None

    async def settle(self) -> None:
        """Drop the lost nodes now, or the ended job would be COMPLETING until they are DOWN."""
        if self._timer:
            self._timer.cancel()
            self._drop_now()
        if self._dropping:
            await asyncio.wait([self._dropping], timeout=_DROP_S)

    def _drop_now(self) -> None:
        async def in_turn(hosts: Sequence[str], earlier: "asyncio.Future[None] | None") -> None:
            if earlier:
                await earlier
            await in_thread(lambda: self._drop(hosts))

        self._dropping = asyncio.ensure_future(in_turn(self._hosts, self._dropping))
        self._timer, self._hosts = None, []


class OuterLauncher:
    def __init__(
        self,
        process: "subprocess.Popen[bytes]",
        mark: str,
        starter: Starter,
        launch: Launch,
        env: Mapping[str, str],
    ) -> None:
        allocation = launch.allocation
        self._process, self._mark, self._allocation = process, mark, allocation
        self._hears_agents = starter.carries_output
        self._passes_signals = launch.agents == "over ssh"  # The starter tells every agent.
        self._uses_scheduler = launch.agents == "by scheduler"
        self._console = Console(env)
        self._console.make_room()  # A blocked log should not keep the result from us.
        self._signals = Signals(self._on_signal)
        self._results: dict[int, RunResult] = {}
        self._srun_errors = b""  # shown only if no agent gives a result
        self._heard_at = time.monotonic()
        self._agents_listen = not starter.carries_output
        self._prompt: DebuggerPrompt | None = None
        self._relays: list[asyncio.Future[None]] = []
        self._losses = _Losses(lambda hosts: allocation.job.drop_nodes(hosts, self._console.say))

    def watch(self, options: Options, observer: Observer) -> RunResult:
        """Follow the process that starts the agents until it ends, and return the job's result."""
        return asyncio.run(self._run(options, observer))

    async def _run(self, options: Options, observer: Observer) -> RunResult:
        recovery, log_dir = options.recovery, options.logging.log_dir
        finish = Finish(self._console, self._signals, self._allocation, recovery, log_dir, observer)
        self._clock = Clock(self._allocation.job, recovery.requeue_on, self._tell_of_time)
        if self._process.stdin:
            self._prompt = DebuggerPrompt(self._process.stdin)
        with self._signals:
            result = await self._await_result()
            self._clock.stop()
            if self._prompt:
                self._prompt.close()
            for relay in self._relays:
                relay.cancel()
            await self._losses.settle()
            return await finish.drain(await finish.conclude(result))

    async def _await_result(self) -> RunResult:
        process, hung_up = self._process, False
        assert process.stdout and process.stderr
        pipes = {1: process.stdout, 2: process.stderr}
        copying = [asyncio.ensure_future(self._copy(pipe, n)) for n, pipe in pipes.items()]
        while (await asyncio.wait(copying, timeout=_TICK_S))[1]:
            patience_s = _AFTER_LOSS_S if self._losses.tasks else _AFTER_RESULT_S
            if self._results and time.monotonic() > self._heard_at + patience_s:
                for each in copying:  # The starter's complaints would follow the job's last output.
                    each.cancel()
                process.terminate()
                with ignoring(subprocess.TimeoutExpired):
                    await in_thread(lambda: process.wait(1))
                process.kill()
                break
            if not hung_up and any(s.loss and s.reader_left for s in self._console.sinks.values()):
                hung_up = True
                self._console.say("whatever read the job's output has left, so the job ends")
                self._signals.take(signal.SIGHUP)
        code = await in_thread(process.wait)
        if self._results:
            return self._results[min(self._results)]
        status = exit_status(code)
        if status == 0 or not self._hears_agents:
            return RunResult(status)
        self._console.write(2, self._srun_errors, None, report_if_lost=False)
        how = f"by {signal_name(status - 128)}" if status > 128 else f"with status {status}"
        summary = f"the {'step' if self._uses_scheduler else 'launch'} ended {how}; see above."
        return RunResult.of_failure(Failure("stopped", status, [], [], summary))

    async def _copy(self, pipe: IO[bytes], stream: int) -> None:
        reader, unpacker = asyncio.StreamReader(), framing.Unpacker(self._mark)
        loop, sink = asyncio.get_running_loop(), self._console.sinks[stream]
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
        while True:
            data = await reader.read(1 << 16)
            self._heard_at = time.monotonic()
            for node, piece in unpacker.feed(data):
                self._take(stream, node, piece)
            if not data:
                return
            # Once the job is over, little more can come.
            while sink.waiting_bytes > self._console.room_bytes and not self._is_over():
                await self._console.flush(_TICK_S)

    def _is_over(self) -> bool:
        return bool(self._results) or self._process.poll() is not None

    def _take(self, stream: int, node: int | None, piece: bytes | RunResult | NodesLost) -> None:
        if isinstance(piece, NodesLost):
            self._losses.take(piece)
            self._results = {n: each for n, each in self._results.items() if n not in piece.tasks}
        elif isinstance(piece, RunResult):
            if node not in self._losses.tasks:  # A node that is cut off takes the lead for lost.
                self._results[node or 0] = piece
        elif not piece:
            self._agents_listen = True
        else:
            if stream == 2:
                piece, errors = self._allocation.steps.filter_srun_errors(piece)
                self._srun_errors += errors
            self._console.write(stream, piece, writer=node)
            if self._prompt:
                self._prompt.note_output(piece)

    def _on_signal(self, number: int, again: bool) -> None:
        if number == signal.SIGINT and self._prompt and self._prompt.is_shown:
            self._signals.seen.pop()
            self._console.say("the run waits in the debugger; `q` there ends it")
            return
        self._clock.look_now()
        self._relays.append(asyncio.ensure_future(self._relay(number)))

    async def _relay(self, number: int) -> None:
        allocation, process, told = self._allocation, self._process, False
        # A warning would kill agents that have no handlers yet.
        while number in WARNING_SIGNALS and not self._agents_listen:
            await asyncio.sleep(_TICK_S)
        while process.poll() is None and not await in_thread(lambda: self._tell_agent(number)):
            if not self._uses_scheduler:
                process.send_signal(number)
                return
            delivery = await in_thread(lambda: allocation.steps.signal_agents(process.pid, number))
            if delivery != "sent" and not self._agents_listen:
                process.terminate()  # No rank has started.
            if delivery != "try again":
                return
            if not told:
                told = True
                self._console.say(f"the controller is away; {signal_name(number)} waits for it")
            await asyncio.sleep(_RETRY_S)

    async def _tell_of_time(self, request: object) -> bool:
        job_id = self._allocation.job_id
        return await in_thread(lambda: control.tell_agent(job_id, self._mark, request))

    def _tell_agent(self, number: int) -> bool:
        """Give the signal to an agent on this node, which relays it without the controller."""
        job_id = self._allocation.job_id
        return not self._passes_signals and control.signal_agent(job_id, self._mark, number)
