"""Read the flight recorder's counts, except while a group's first collective may be entering it.

torch adds a group to that table in two steps, and reads the table with no lock. A read from our
thread between those steps kills the rank with SIGSEGV.
"""

import time
from collections.abc import Mapping

from ddplaunch.protocol import Frames
from ddplaunch.rank import torch_private

# Here a first collective may follow sends and receives, which hide it in the number of calls.
_ISSUERS = ("/distributed_c10d.py", "/torch/distributed/utils.py")


class CollectiveCounts:
    def __init__(self) -> None:
        self.read_at = time.monotonic()
        self._counts: dict[str, tuple[int, int]] = {}
        self._called_once: set[object] = set()
        self._first_calls: set[object] = set()  # the groups whose one call may not have returned
        self._frames: Frames = []

    def latest(self, calls: Mapping[object, int], frames: Frames) -> dict[str, tuple[int, int]]:
        """torch counts a call before it records it, which under NCCL can be seconds later."""
        called_once = {group for group, count in calls.items() if count == 1}
        # A first call has returned once a second one is made, or the script has moved on.
        unmoved = self._first_calls if frames == self._frames else set()
        self._first_calls = (called_once - self._called_once) | (called_once & unmoved)
        self._called_once, self._frames = called_once, frames
        if not self._first_calls and not (frames and frames[-1][0].endswith(_ISSUERS)):
            self._counts, self.read_at = torch_private.collective_counts(), time.monotonic()
        return self._counts
