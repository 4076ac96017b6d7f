"""What an agent would do, for a rank that has none: under torchrun, bare srun or plain python."""

import atexit
import contextlib
import ctypes
import functools
import os
import sys
from datetime import timedelta
from types import TracebackType

from ddplaunch import schedulers
from ddplaunch.detect.entry import Entry
from ddplaunch.detect.script import scan
from ddplaunch.errors import LaunchError, say
from ddplaunch.rank import agent_pipe, stores, warning
from ddplaunch.rank.ending import GroupEnder
from ddplaunch.rank.world import World

_SAVING = timedelta(minutes=30)  # for the other ranks to leave, whatever --timeout says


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


def stand_in(world: World) -> None:
    atexit.register(_leave, world, GroupEnder(world))
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    if script and scan(Entry("script", script, None, ())).calls_should_stop:
        warning.hold_term()


def ask_for_requeue(world: World) -> None:
    """The first rank to ask does it, once the others have left and so finished saving."""

    def requeue_last() -> None:
        with contextlib.suppress(RuntimeError):  # a rank that died never says that it left
            world.store.wait(["left"], _SAVING)
        scheduler = schedulers.detect(schedulers.without_inherited(os.environ))
        if status := scheduler.requeue(world.config.max_requeues, say):
            _exit_with(status)

    if world.store.add("requeue", 1) == 1:
        world.after_leaving.append(requeue_last)


def _exit_with(status: int) -> None:
    """Python has fixed its status by now. An exit handler of C changes it, after Python's."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(status), None)
    libc["__cxa_atexit"](libc.fflush, None, None)


def _leave(world: World, end_group: GroupEnder) -> None:
    def say_so() -> None:
        with contextlib.suppress(RuntimeError):
            if world.store.add("left/count", 1) == world.config.world_size:
                stores.release(world.store, "left")

    if world.is_this_process():
        world.after_leaving.append(say_so)
        world.leave(end_group)
