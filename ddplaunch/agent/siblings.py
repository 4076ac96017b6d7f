"""This module finds out whether a step's other tasks on this node run ddplaunch too."""

import os
import socket
import time
import zlib

from ddplaunch.base.errors import LaunchError
from ddplaunch.plan.shape import Launch

_LATE_S = 10  # The tasks start together, but a busy node can hold one back for seconds.
_held: list[socket.socket] = []


def _name(launch: Launch, local_rank: int) -> str:
    identity = zlib.crc32(os.fsencode(f"{launch.identity}/{launch.task and launch.task.node_rank}"))
    return f"\0ddplaunch-task/{os.getuid()}/{identity}/{local_rank}"


def claim_task(launch: Launch) -> None:
    """Claim this task for one launch, since two would share an identity and could swap members."""
    if not launch.task or launch.size == 1:
        return
    _held.append(claim := socket.socket(socket.AF_UNIX))
    try:
        claim.bind(_name(launch, launch.task.local_rank))
    except OSError:
        raise LaunchError(
            f"{launch.reason} runs another launch already. Give each its own --rdzv-id."
        ) from None
    claim.listen()


def any_come(launch: Launch) -> bool:
    """Tell a node's first task whether the second one runs ddplaunch too, waiting briefly."""
    give_up_at = time.monotonic() + _LATE_S
    while time.monotonic() < give_up_at:
        with socket.socket(socket.AF_UNIX) as client:
            if client.connect_ex(_name(launch, 1)) == 0:
                return True
        time.sleep(0.02)
    return False
