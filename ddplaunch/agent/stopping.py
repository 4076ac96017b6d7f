"""End one rank. It has until a deadline, as under torchrun, unless it only waits for others."""

import asyncio
import signal
import time
from collections.abc import Callable

from ddplaunch.agent.rank_process import Rank
from ddplaunch.base.processes import KILL_GRACE_S
from ddplaunch.comms.protocol import RankStack
from ddplaunch.comms.stacks import (
    is_in_standard_library,
    is_saving,
    may_wait_in_torch,
    waits_for_peers,
)

_TICK_S, _LOOK_S = 0.02, 0.5


async def stop_rank(
    rank: Rank,
    term: bool,
    warned: bool,
    kill_at: Callable[[], float],
    culprit_is_gone: Callable[[], bool],
) -> None:
    """`kill_at` gives the deadline, which may move closer meanwhile."""
    began = time.monotonic()
    stack = await rank.stack()
    # TERM would cut a save or a signal handler short. After a warning, a silent rank may be in one.
    while term and rank.is_busy and time.monotonic() < kill_at():
        saves = is_saving(stack.frames) and not waits_for_peers(stack.frames)
        if not (saves or stack.in_handler or (warned and rank.is_watched and not stack.frames)):
            break
        await asyncio.sleep(_LOOK_S)
        stack = await rank.stack()
    if not rank.reported_exit:  # Otherwise it is running its exit handlers.
        rank.end(signal.SIGTERM if term else None)
    look_at = time.monotonic() + KILL_GRACE_S
    while not rank.exited.is_set():
        now = time.monotonic()
        if now >= kill_at():
            why = f"still running {now - began:.0f} s after the attempt was stopped"
            rank.kill(f"{why} (--shutdown-timeout)" if now > began + 2 * KILL_GRACE_S else why)
            return
        is_victim = rank.exit is not None and rank.exit.kind == "communication"
        if is_victim and not rank.is_busy and culprit_is_gone():
            rank.end(signal.SIGTERM)  # Its exit handlers have run, and torchrun sends it now too.
        if now >= look_at:
            before, stack = stack, await rank.stack()
            if rank.in_teardown or (not warned and _only_waits(before, stack)):
                rank.kill("waiting for other ranks")
                return
            look_at = time.monotonic() + KILL_GRACE_S
        await asyncio.sleep(_TICK_S)


def _only_waits(before: RankStack, after: RankStack) -> bool:
    """Tell whether the rank has stood still in a call that needs the ranks which have failed."""
    frames = after.frames
    if not frames or (frames, after.calls) != (before.frames, before.calls) or after.in_handler:
        return False
    if waits_for_peers(frames):
        return True
    if not any(after.calls.values()) or is_saving(frames):
        return False
    # On a GPU a collective returns at once, and the rank waits at any later use of its result.
    return may_wait_in_torch(frames) or (
        after.uses_gpu and not is_in_standard_library(frames[-1][0])
    )
