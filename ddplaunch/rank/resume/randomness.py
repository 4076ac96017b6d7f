"""Take and restore the states of this process's global random generators."""

import contextlib
import pickle
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch

from ddplaunch.rank.hooks import torch_private

State = dict[str, Any]


def take(with_gpus: bool = True) -> State:
    state: State = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy_random := sys.modules.get("numpy.random"):
        state["numpy"] = numpy_random.get_state()
    if with_gpus and torch.cuda.is_initialized():
        state["gpus"] = {n: torch.cuda.get_rng_state(n) for n in torch_private.gpus_with_context()}
    return state


def restore(state: State) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if "numpy" in state:
        __import__("numpy.random").random.set_state(state["numpy"])
    for index, of_gpu in state.get("gpus", {}).items():
        if index < torch.cuda.device_count():
            torch.cuda.set_rng_state(of_gpu, index)


def as_bytes() -> bytes:
    """Return the state in a form that a DataLoader's worker sends cheaply."""
    state = take(with_gpus=False)
    return pickle.dumps(state | {"torch": bytes(state["torch"].tolist())})


def restore_bytes(data: bytes) -> None:
    state = pickle.loads(data)
    restore(state | {"torch": torch.tensor(list(state["torch"]), dtype=torch.uint8)})


@contextlib.contextmanager
def left_unchanged() -> Iterator[None]:
    state = take()
    try:
        yield
    finally:
        restore(state)
