"""A rank's last exit handler, which ends what is ours once the script's handlers have run."""

import atexit
import gc
import os
from collections.abc import Callable

from ddplaunch.comms import protocol
from ddplaunch.rank import agent_pipe


class Teardown:
    """Make this before torch is imported, since exit handlers run from the last to the first.

    multiprocessing's own handler waits for the script's children, and must have no deadline.
    """

    def __init__(self) -> None:
        self._steps: list[tuple[int, Callable[[], None]]] = []
        self.at_scripts_end: list[Callable[[], None]] = []  # before the agent hears of that
        atexit.register(self._run)

    def add(self, step: Callable[[], None]) -> None:
        """Add a step. Steps run from the last to the first, in the process that added them."""
        self._steps.append((os.getpid(), step))

    def _run(self) -> None:
        gc.unfreeze()  # Python would not finalise what only frozen objects refer to.
        agent_pipe.tell(protocol.Leaving(in_teardown=True))
        try:
            for pid, step in reversed(self._steps):
                if pid == os.getpid():
                    step()
        finally:
            agent_pipe.tell(protocol.Leaving(in_teardown=False))
