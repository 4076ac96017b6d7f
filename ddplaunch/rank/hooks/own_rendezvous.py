"""Let a script, and the processes that it starts, meet at a port of their own.

Under a launcher, torch takes every port for that launcher's store, and would wait there for ever.
A child that multiprocessing spawns loads this module too, so it does not import torch.
"""

import os
import sys
from typing import Any, NamedTuple

from ddplaunch.base.errors import LaunchError
from ddplaunch.rank.hooks import torch_private
from ddplaunch.rank.hooks.after_import import after_import

_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"


class Place(NamedTuple):
    """The launcher's store, and the rank that this process is or descends from."""

    address: str
    port: int
    attempt: int
    rank: int


def install(place: Place) -> None:
    def patch() -> None:
        torch_private.wrap_store_creation(lambda create: _StoreCreator(place, create))
        torch_private.send_to_spawned_children(_InstallInChild(place))

    after_import("torch", patch)


class _InstallInChild:
    """Installs the same patch in the process that unpickles it."""

    def __init__(self, place: Place) -> None:
        self._place = place

    def __reduce__(self) -> Any:
        return install, (self._place,)


class _StoreCreator:
    """Stands in for the function by which init_process_group and init_rpc reach their store."""

    def __init__(self, place: Place, create: Any) -> None:
        self._place, self._create = place, create

    def __call__(
        self, host: str, port: int, rank: int, size: int, *args: Any, **kwargs: Any
    ) -> Any:
        before = os.environ.get(_AGENT_STORE, "False")
        if before == "True" and size > 1:
            self._claim(f"{host}:{port}", rank, size)
        os.environ[_AGENT_STORE] = str(int(port) == self._place.port)
        try:
            return self._create(host, port, rank, size, *args, **kwargs)
        finally:
            os.environ[_AGENT_STORE] = before

    def _claim(self, endpoint: str, rank: int, size: int) -> None:
        """Refuse a rank that has been taken from below another of ours, as it could only hang."""
        address, port, attempt, own = self._place
        store = sys.modules["torch"].distributed.TCPStore(address, port, is_master=False)
        store.set(met_key(attempt), "")
        key = f"ddplaunch/{attempt}/claims/{endpoint}/{size}/{rank}"
        if (first := int(store.compare_set(key, "", str(own)))) != own:
            raise LaunchError(
                f"ranks {first} and {own} of this job both start a rank {rank} of {size} at "
                f"{endpoint}. If the script starts ranks of its own, launch it with "
                "--nproc-per-node 1 --init never."
            )


def met_key(attempt: int) -> str:
    """Name the key that shows that some process has met others without our help."""
    return f"ddplaunch/{attempt}/met"
