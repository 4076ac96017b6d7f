"""Make again, in a forked rank, what the preloaded packages fixed when they were imported."""

import os
import sys
import uuid
from collections.abc import Callable
from typing import Any


def _seed_torch(torch: Any) -> None:
    torch.default_generator.seed()


def _seed_numpy(numpy_random: Any) -> None:
    numpy_random.seed()


def _renew_authkey(multiprocessing: Any) -> None:
    multiprocessing.current_process().authkey = os.urandom(32)


def _renew_lightning_rank(module: Any) -> None:
    module.rank_zero_only.rank = module._get_rank() or 0


def _renew_torchmetrics_rank(module: Any) -> None:
    module.rank_zero_only.rank = int(os.environ.get("LOCAL_RANK", 0))


def _renew_session_id(hub: Any) -> None:
    hub.SESSION_ID = uuid.uuid4().hex


# Python's own `random` reseeds itself after a fork.
_AFTER_FORK: dict[str, Callable[[Any], None]] = {
    "torch": _seed_torch,
    "numpy.random": _seed_numpy,
    "multiprocessing": _renew_authkey,
    "multiprocess": _renew_authkey,
    "lightning.fabric.utilities.rank_zero": _renew_lightning_rank,
    "lightning_fabric.utilities.rank_zero": _renew_lightning_rank,
    "torchmetrics.utilities.prints": _renew_torchmetrics_rank,
    "transformers.utils.hub": _renew_session_id,
}


def after_fork() -> None:
    """Call this once the rank has its variables."""
    for name, renew in _AFTER_FORK.items():
        if module := sys.modules.get(name):
            renew(module)
