"""What an agent would do, for a rank that has none: under torchrun, bare srun or plain python."""

import contextlib
import functools
import os
import signal
import sys
from types import TracebackType

from ddplaunch.errors import LaunchError, say
from ddplaunch.rank import agent_pipe, stores
from ddplaunch.rank.world import World
from ddplaunch.schedulers.slurm.env import read_job


@functools.cache
def hide_our_tracebacks() -> None:
    """An error of ours says all there is to say in its message."""
    theirs = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, LaunchError):
            say(f"error: {error}")
        else:
            theirs(kind, error, trace)

    if not agent_pipe.is_connected():
        sys.excepthook = hook


def ask_for_requeue(world: World) -> None:
    """The first rank to ask does it, once the others have left and so finished saving."""

    def requeue_last() -> None:
        from ddplaunch.schedulers.slurm.requeue import requeue

        with contextlib.suppress(RuntimeError):  # a rank that died never says that it left
            stores.await_release(world.store, "left")
        requeue(read_job(os.environ), world.config.max_requeues, os.environ, say)

    if world.store.add("requeue", 1) == 1:
        world.after_leaving.append(requeue_last)


def leave(world: World) -> None:
    def say_so() -> None:
        signal.alarm(0)
        with contextlib.suppress(RuntimeError):
            if world.store.add("left/count", 1) == world.config.world_size:
                stores.release(world.store, "left")

    if world.is_this_process():
        world.after_leaving.append(say_so)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # teardown's deadline
        signal.alarm(max(1, round(world.config.shutdown_timeout_s)))
        world.leave()
