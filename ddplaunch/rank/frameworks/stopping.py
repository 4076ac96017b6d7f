"""Help the frameworks' callbacks to see a warning on the same step on all ranks, and leave."""

import os
import signal
from collections.abc import Collection
from typing import NoReturn

from ddplaunch.base.errors import say
from ddplaunch.base.processes import WARNING_SIGNALS
from ddplaunch.comms import protocol
from ddplaunch.rank import agent_pipe
from ddplaunch.rank.api import world
from ddplaunch.rank.hooks.stop_request import Stopper


def warn(text: str) -> None:
    if os.environ.get("RANK") == "0":
        say(f"warning: {text}")


def check_version(name: str, version: str, known_majors: Collection[str]) -> None:
    if version.partition(".")[0] not in known_majors:
        warn(f"{name} {version} is not a version that we know. Check that a warned job resumes.")


def stops_on_term() -> bool:
    return "time-limit" in world.current().config.recovery.requeue_on


def listen() -> Stopper:
    """Start listening for the signals that ask for a stop. Every rank must call this."""
    numbers = (*WARNING_SIGNALS, signal.SIGTERM) if stops_on_term() else WARNING_SIGNALS
    return Stopper(world.current(), numbers)


def leave_for_requeue(step: int) -> NoReturn:
    """Ask for a requeue and exit, so that later code does not take the training for finished."""
    if world.current().config.rank == 0:
        say(f"saved at step {step}, for a requeue")
    agent_pipe.tell(protocol.AskRequeue())
    raise SystemExit(0)
