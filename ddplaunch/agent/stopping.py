"""End one rank: soon if it only waits, and in good time if it is at work."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Callable

from ddplaunch.agent.rank_process import Rank
from ddplaunch.processes import KILL_GRACE_S, disposition
from ddplaunch.protocol import Frames
from ddplaunch.stacks import is_saving, waits_for_peers

_LOOK_S = 0.5


async def stop_rank(rank: Rank, term: bool, is_program: bool, kill_at: Callable[[], float]) -> None:
    """`kill_at` is the deadline for a rank that is at work. It may move closer meanwhile."""
    began = time.monotonic()
    before = (await rank.stack()).frames if not rank.has_spoken else ()
    # A rank whose script has ended is running its exit handlers, which TERM would cut short.
    if not rank.has_spoken:
        rank.end(signal.SIGTERM if term else None)
    idle_at = time.monotonic() + KILL_GRACE_S
    while not rank.exited.is_set():
        now = time.monotonic()
        if now >= kill_at():
            flag = " (--shutdown-timeout)" * (idle_at > now > began + KILL_GRACE_S + _LOOK_S)
            rank.kill(f"still running {now - began:.0f} s after the attempt was stopped{flag}")
        elif now >= idle_at:
            rank.kill("waiting for other ranks, or deaf to SIGTERM")
        else:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(
                    rank.exited.wait(), min(_LOOK_S, kill_at() - now, idle_at - now)
                )
            if time.monotonic() > idle_at - 1.5 * _LOOK_S and await _works(
                rank, is_program, before
            ):
                idle_at = time.monotonic() + 2 * _LOOK_S  # one idle look proves nothing
            continue
        return


async def _works(rank: Rank, is_program: bool, before: Frames) -> bool:
    if not rank.pid or not rank.is_busy:
        return False
    handles_term = disposition(rank.pid, signal.SIGTERM) == "caught"
    if is_program:  # it shows no stack
        return handles_term
    frames = (await rank.stack()).frames
    if not frames or waits_for_peers(frames):
        return False
    return rank.has_spoken or is_saving(frames) or (handles_term and frames != before)
