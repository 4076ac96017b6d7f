"""End the process group with a deadline, in a rank that no agent would kill."""

import threading

from ddplaunch.errors import say
from ddplaunch.rank import devices
from ddplaunch.rank.world import World


class GroupEnder:
    """Under NCCL the end waits for the node's other ranks, which may be at work for long."""

    def __init__(self, world: World) -> None:
        self._world, self._due = world, threading.Event()
        # From Python 3.12 an exit handler cannot start one.
        self._thread = threading.Thread(target=self._end, name="ddplaunch-end", daemon=True)
        self._thread.start()

    def __call__(self) -> None:
        """If the deadline passes, the rank exits all the same, with the script's own status."""
        config = self._world.config
        self._due.set()
        self._thread.join(max(1, config.shutdown_timeout_s))
        if self._thread.is_alive():
            say(
                f"warning: rank {config.rank} leaves its process group unended, after waiting "
                f"{config.shutdown_timeout_s:g} s for the other ranks (--shutdown-timeout)"
            )

    def _end(self) -> None:
        self._due.wait()
        if self._world.has_group():
            if devices.has_started():
                devices.select(self._world.device)  # the choice is each thread's own
            self._world.end_group()
