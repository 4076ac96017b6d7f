"""Send test traffic between two neighbours and among all ranks, and check every value."""

import statistics
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ddplaunch.rank.api import stores

_PINGS = 20
_SIZES = [2**power for power in (16, 18, 20, 22, 23, 23, 23)]  # in 4-byte elements
_LONG_ENOUGH_S = 0.5  # A slow link is not sent the larger sizes.
_ALL_REDUCE_SIZE = 2**18


class WrongValue(Exception):
    """A wrong value has arrived. The message is the whole finding."""


def _require(tensor: torch.Tensor, expected: torch.Tensor | int) -> None:
    if not bool((tensor == expected).all()):
        raise WrongValue("a wrong value arrived")


def measure_link(
    store: dist.Store, side: int, device: torch.device, timeout: timedelta
) -> dict[str, float]:
    """Measure the latency and bandwidth between two ranks. Side 0 sends and side 1 echoes.

    They have a group of their own, so that a broken link spoils no other test.
    """
    kind: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
    group = kind(store, side, 2, timeout)

    def move(tensor: torch.Tensor, sender: int) -> None:
        (group.send if side == sender else group.recv)([tensor], 1 - side, 0).wait()
        tensor[0].item()  # This blocks until the data has arrived, which NCCL's wait does not.

    def round_trip_s(size: int) -> float:
        expected = torch.arange(1, size + 1, dtype=torch.int32, device=device)
        out = torch.zeros_like(expected) if side else expected.clone()
        back = torch.zeros_like(expected)
        move(torch.zeros(1, device=device), sender=1)  # Side 1 says that its buffers are ready.
        started = time.perf_counter()
        move(out, sender=0)
        move(out if side else back, sender=1)
        elapsed_s = time.perf_counter() - started
        _require(out if side else back, expected)
        return elapsed_s

    latency_s = statistics.median(round_trip_s(1) for _ in range(_PINGS)) / 2
    rates = []
    for size in _SIZES:
        elapsed_s = torch.tensor([round_trip_s(size)], device=device)
        move(elapsed_s, sender=0)  # Both sides must stop at the same size.
        rates.append(2 * 4 * size / elapsed_s.item())
        if elapsed_s.item() > _LONG_ENOUGH_S:
            break
    # Gloo resets a link that it closes, which loses the data in transit.
    stores.meet(store, "done", 2)
    return {"latency_s": latency_s, "bytes_per_s": max(rates)}


def _all_reduce(rank: int, size: int, device: torch.device) -> None:
    values = torch.full([_ALL_REDUCE_SIZE], rank + 1, dtype=torch.int32, device=device)
    dist.all_reduce(values)
    _require(values, size * (size + 1) // 2)


def _scatter(rank: int, size: int, device: torch.device) -> None:
    mine = torch.zeros(1, device=device)
    parts = list(torch.arange(1.0, size + 1, device=device).split(1)) if rank == 0 else None
    dist.scatter(mine, parts, src=0)
    _require(mine, rank + 1)


def _send_recv(rank: int, size: int, device: torch.device) -> None:
    """Pass each rank's number to the next. Even ranks send first, so that not all wait at once."""
    mine, theirs = torch.tensor([rank + 1], device=device), torch.tensor([0], device=device)
    if size > 1:
        if rank % 2 == 0:
            dist.send(mine, (rank + 1) % size)
        dist.recv(theirs, (rank - 1) % size)
        if rank % 2 == 1:
            dist.send(mine, (rank + 1) % size)
        _require(theirs, (rank - 1) % size + 1)


COLLECTIVES: dict[str, Callable[[int, int, torch.device], None]] = {
    "all-reduce": _all_reduce,
    "scatter": _scatter,
    "send/recv": _send_recv,
}
