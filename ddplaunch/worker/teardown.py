"""A rank's last exit handler, which ends what is ours once all that is the script's has run."""

import atexit
import os
from collections.abc import Callable

from ddplaunch import protocol
from ddplaunch.rank import agent_pipe


class Teardown:
    """Make it before torch is imported. Handlers run last to first, and multiprocessing's own,
    which waits for the script's children, must not come under teardown's deadline.
    """

    def __init__(self) -> None:
        self._steps: list[tuple[int, Callable[[], None]]] = []
        atexit.register(self._run)

    def add(self, step: Callable[[], None]) -> None:
        """Steps run last to first, and only in the process that added them."""
        self._steps.append((os.getpid(), step))

    def _run(self) -> None:
        agent_pipe.tell(protocol.Leaving(os.getpid()))
        for pid, step in reversed(self._steps):
            if pid == os.getpid():
                step()
