"""A thread in each rank, which answers the agent and notices what would pass in silence.

It only reads, and an error of its own goes no further than a debug line. `--watch off` removes it.
"""

import functools
import inspect
import os
import random
import select
import signal
import sys
import threading
import time
from collections.abc import Collection
from types import CodeType
from typing import TYPE_CHECKING, Any

from ddplaunch.base import wire
from ddplaunch.base.debug import ignoring
from ddplaunch.base.processes import RELAYED_SIGNALS
from ddplaunch.base.threads import in_hidden_thread, without_collection
from ddplaunch.comms import protocol, stacks
from ddplaunch.comms.preloading import Order
from ddplaunch.detect.torch_facts import is_set_too_late
from ddplaunch.rank import agent_pipe
from ddplaunch.rank.agent_pipe import warn
from ddplaunch.rank.hooks import torch_private
from ddplaunch.rank.start import exit_record

if TYPE_CHECKING:  # These import torch.
    from ddplaunch.rank.api.world import World
    from ddplaunch.rank.hooks.progress import Sampler

_SAMPLE_S = 0.1  # on average; at random, so as not to keep time with the steps
_SETTLED_S = 60  # by when a script should have set its variables and started its group
_STUCK_S = 10
_STOP_S = 2
_READ_LATE = ("CUDA_MODULE_LOADING", "CUDA_HOME", "CUDA_PATH")  # torch itself sets the first.
_USUAL_SIGNALS = (*RELAYED_SIGNALS, signal.SIGALRM, signal.SIGXCPU, signal.SIGCONT)


class RankMonitor:
    def __init__(self, order: Order, early: Collection[str]) -> None:
        """`early` names the packages that were loaded sooner than the script would have."""
        self.world: World | None = None
        self.sampler: Sampler | None = None
        self._order, self._early, self._pid = order, early, os.getpid()
        self._variables, self._path = dict(os.environ), list(sys.path)
        self._check_at: float | None = None
        if os.environ["RANK"] == "0":
            self._check_at = time.monotonic() + _SETTLED_S
        self._handlers: set[CodeType] = set()
        self._stuck_since: float | None = None
        self._connecting_since: float | None = None
        self._gpus: protocol.GpuUse | None = protocol.GpuUse(())  # None once training is under way
        self._at_work = threading.Lock()
        in_hidden_thread(self._run)

    def script_ended(self, succeeded: bool) -> None:
        if os.getpid() == self._pid:
            with ignoring(Exception):
                self._check_set_up(expects_group=succeeded)

    def stop(self) -> None:
        """Keep the thread out of torch from now on. Python's exit would abort it in there."""
        self._at_work.acquire(timeout=_STOP_S)

    def _run(self) -> None:
        agent_pipe.tell(protocol.Watching(threading.get_native_id()))
        poll, decoder, dice = select.poll(), wire.Decoder(), random.Random()
        for from_agent in agent_pipe.descriptors()[:1]:
            poll.register(from_agent, select.POLLIN)

        def work(ready: list[tuple[int, int]]) -> None:
            with self._at_work, ignoring(Exception):
                for descriptor, event in ready:
                    if event == select.POLLIN and agent_pipe.is_connected():
                        for request in decoder.feed(os.read(descriptor, 1 << 16)):
                            agent_pipe.tell(self._describe(request))
                    else:  # The agent is gone, or the script has closed our files.
                        poll.unregister(descriptor)
                self._look()

        while True:
            without_collection(work, poll.poll(dice.uniform(0.5, 1.5) * _SAMPLE_S * 1000))

    def _look(self) -> None:
        self._note_handlers()
        if self._check_at and time.monotonic() > self._check_at - _SETTLED_S / 2:
            if any(
                "importlib._bootstrap" in code.co_filename for code, _ in stacks.main_thread_steps()
            ):
                self._check_at = time.monotonic() + _SETTLED_S  # Imports can take minutes.
            elif time.monotonic() > self._check_at:
                self._check_set_up(expects_group=True)
        if self.sampler and self.world:
            frames = stacks.as_frames(stacks.main_thread_steps())
            if sample := self.sampler.sample(frames):
                agent_pipe.tell(sample)
            self._check_stuck_error(frames, self.sampler.communicated_at)
            self._check_connecting(self.world, frames)
            self._name_gpus(self.world, is_last_time=bool(sample and sample.samples))

    def _name_gpus(self, world: "World", is_last_time: bool) -> None:
        """Tell the agent which GPUs are in use. If one breaks, NCCL aborts and does not name it."""
        from ddplaunch.rank.api import devices  # It imports torch.

        if self._gpus and world.config.gpu is not None:
            if (gpus := devices.describe_use(world.config)).names != list(self._gpus.names):
                agent_pipe.tell(gpus)
            self._gpus = None if is_last_time else gpus

    def _check_connecting(self, world: "World", frames: protocol.Frames) -> None:
        """Apply the timeout that was asked for to NCCL's first collective, as torch does not."""
        if not world.connect_timeout:
            return
        counts = list(torch_private.calls_issued().values())
        if counts not in ([0], [1]):  # Another group may have a longer timeout.
            world.connect_timeout = None
        elif not stacks.may_be_connecting(frames):
            self._connecting_since = None
        elif self._connecting_since is None:
            self._connecting_since = time.monotonic()
        elif time.monotonic() > self._connecting_since + world.connect_timeout.total_seconds():
            world.connect_timeout = None
            agent_pipe.tell(protocol.NeverConnected(stacks.without_ours(frames)))

    def _describe(self, request: protocol.WantStack) -> protocol.RankStack:
        self._note_handlers()
        steps = stacks.main_thread_steps()
        cuda = sys.modules["torch"].cuda if self.world else None
        stack = protocol.RankStack(
            rank=request.rank,
            frames=stacks.as_frames(steps),
            handling=_handled_error(),
            calls=torch_private.calls_issued() if self.world else {},
            uses_gpu=bool(cuda and cuda.is_initialized()),
            in_handler=any(code in self._handlers for code, _ in steps),
        )
        with ignoring(RuntimeError):  # A broken GPU answers with its error.
            if request.asks_about == "nccl" and cuda:
                return stack._replace(nccl_has_failed=torch_private.nccl_has_failed())
            if request.asks_about == "gpu" and cuda:
                streams = map(cuda.default_stream, torch_private.gpus_with_context())
                return stack._replace(gpu_is_idle=all(stream.query() for stream in streams))
        return stack

    def _note_handlers(self) -> None:
        """Remember the code of each handler, since one may replace itself as it begins."""
        for number in _USUAL_SIGNALS:
            handler: Any = signal.getsignal(number)
            while isinstance(handler, functools.partial):
                handler = handler.func
            if callable(handler):
                # A decorator's own code may stand on the stack for other functions too.
                for function in (inspect.unwrap(handler), type(handler).__call__):
                    if isinstance(code := getattr(function, "__code__", None), CodeType):
                        self._handlers.add(code)

    def _check_stuck_error(self, frames: protocol.Frames, communicated_at: float) -> None:
        """Warn once of an error whose `finally` or `except` block waits for the other ranks."""
        is_stuck = time.monotonic() > communicated_at + _STUCK_S and stacks.waits_for_peers(frames)
        if is_stuck and self._stuck_since != communicated_at:
            self._stuck_since = communicated_at
            if self.world and (error := _handled_error()):
                warn(
                    f"rank {self.world.config.rank} on {os.uname().nodename} {error.summary}, and "
                    f"has waited {_STUCK_S} s in {frames[-1][2]} while handling that. It goes on; "
                    "--timeout or --stall-timeout would end it."
                )

    def _check_set_up(self, expects_group: bool) -> None:
        """Warn, once and on rank 0, of what the scan of the script may have got wrong."""
        if not self._check_at:
            return
        self._check_at, world = None, self.world
        size, expected = int(self._variables["WORLD_SIZE"]), self._order.group_expected
        if expects_group and expected and size > 1 and not (world and world.has_met_peers()):
            warn(
                f"the group was left to the script ({expected}), but none has started, so {size} "
                "copies run alone. To have it started for them, use --init always."
            )
        for name, _ in dict(os.environ).items() - self._variables.items():
            if self._early and is_set_too_late(name):
                warn(f"the script set {name} after torch was preloaded. Use --start spawn.")
            elif world and name.startswith(world.too_late) and name not in _READ_LATE:
                warn(
                    f"the script set {name} after its group had been started for it. Set it before "
                    "`import torch`, or have the script start the group."
                )
        for folder in set(sys.path) - set(self._path) if self._early else ():
            names = os.listdir(folder) if os.path.isdir(folder) else []
            for name in {name.removesuffix(".py") for name in names}.intersection(self._early):
                warn(f"{name} was preloaded, so that in {folder} is not used. Use --start spawn.")


def _handled_error() -> protocol.RankExit | None:
    """Describe the exception that the main thread is handling, if there is one."""
    error: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error = error[1] if isinstance(error, tuple) else error  # It is a tuple before Python 3.12.
    with ignoring(Exception):
        return None if error is None else exit_record.describe_handled(error)
    return None
