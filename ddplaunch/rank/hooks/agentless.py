"""Do an agent's work in a rank that has none, as under torchrun, bare srun or plain python."""

import atexit
import ctypes
import functools
import threading
from datetime import timedelta
from typing import NoReturn

from ddplaunch import schedulers
from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import say
from ddplaunch.base.threads import in_hidden_thread
from ddplaunch.comms import protocol
from ddplaunch.rank import agent_pipe
from ddplaunch.rank.api import devices, stores
from ddplaunch.rank.api.world import World
from ddplaunch.rank.hooks.progress import Sampler
from ddplaunch.rank.hooks.stop_request import ask_agent
from ddplaunch.schedulers import requeue

_SAVING = timedelta(minutes=30)  # for the other ranks to leave, whatever --timeout says

_sampler: Sampler | None = None


@functools.cache
def install_agentless_hooks(world: World) -> None:
    global _sampler
    if agent_pipe.is_connected() and world.config.agent_socket:
        return
    if world.config.recovery.requeue_on and world.config.recovery.watch:
        _sampler = Sampler()  # The guard against endless requeues asks whether it has trained.
    atexit.register(_leave, world, _GroupEnder(world))


class _GroupEnder:
    """Ends the process group with a deadline. Under NCCL that waits for the node's other ranks."""

    def __init__(self, world: World) -> None:
        self._world, self._due, self._done = world, threading.Event(), threading.Event()
        in_hidden_thread(self._end)  # From Python 3.12, an exit handler cannot start a thread.

    def __call__(self) -> None:
        """End the group. If the deadline passes, the rank exits with the script's own status."""
        config = self._world.config
        self._due.set()
        if not self._done.wait(max(1, config.recovery.shutdown_timeout)):
            say(
                f"warning: rank {config.rank} leaves its process group unended, after waiting "
                f"{config.recovery.shutdown_timeout:g} s for the other ranks (--shutdown-timeout)"
            )

    def _end(self) -> None:
        self._due.wait()
        try:
            if self._world.has_group() and devices.has_started():
                devices.select(self._world.device)  # Each thread has its own current device.
            self._world.end_group()
        finally:
            self._done.set()


def leave_for_requeue(world: World) -> NoReturn:
    if not ask_agent(world.config, protocol.AskRequeue()):
        _ask_for_requeue(world)
    raise SystemExit(0)


def _ask_for_requeue(world: World) -> None:
    """Have the first rank that asks requeue the job, once the others have saved and left."""

    def requeue_last() -> None:
        with ignoring(RuntimeError):  # A rank that died never says that it left.
            world.store.wait(["left"], _SAVING)
        allocation = schedulers.current()
        if refusal := requeue.carry_out(allocation, world.config.recovery, progressed, say):
            _exit_with(refusal.status)
        else:
            allocation.job.end_script()

    progressed = _sampler is None or bool(_sampler.sample(()))
    if world.store.add("requeue", 1) == 1:
        world.after_leaving.append(requeue_last)


def _exit_with(status: int) -> None:
    """Change the exit status, which Python has fixed by now, once Python has wholly ended."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(status), None)
    libc["__cxa_atexit"](libc.fflush, None, None)


def _leave(world: World, end_group: _GroupEnder) -> None:
    def say_so() -> None:
        with ignoring(RuntimeError):
            if world.store.add("left/count", 1) == world.config.world_size:
                stores.release(world.store, "left")

    if world.is_this_process():
        world.after_leaving.append(say_so)
        world.leave(end_group)
