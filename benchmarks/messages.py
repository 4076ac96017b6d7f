"""Throughput of ddplaunch.send and recv at 16 MB, as a share of raw dist.send's.

    python benchmarks/messages.py

Two CPU ranks over loopback. The ways take turns, so that other load falls on all of them alike.
Raw dist.recv fills a buffer that it keeps, while ddplaunch.recv returns a new tensor each time.
"""

import json
import statistics
import time

import torch
import torch.distributed as dist

import ddplaunch

MEGABYTES, BURST = 16, 4


def time_ways(rank: int, rounds: int) -> dict[str, list[float]]:
    tensor = torch.rand(MEGABYTES * 2**20 // 4)
    ways = {
        "raw": (lambda: dist.send(tensor, 1), lambda: dist.recv(tensor, 0)),
        "named": (lambda: ddplaunch.send(tensor, 1), lambda: ddplaunch.recv(0)),
        "any": (lambda: ddplaunch.send(tensor, 1), ddplaunch.recv),
    }
    names = list(ways)
    seconds = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % 3 :] + names[: turn % 3]:
            dist.barrier()
            start = time.perf_counter()
            for _ in range(BURST):
                _kept = ways[name][rank]()  # as a real loop holds one message while the next comes
            seconds[name].append((time.perf_counter() - start) / BURST)
    return seconds


def measure(rounds: int = 150) -> dict[str, float]:
    seconds = ddplaunch.spawn(time_ways, rounds, devices="cpu,cpu")[1]  # the receiver's clock

    def share_of_raw(name: str) -> float:
        pairs = zip(seconds["raw"], seconds[name], strict=True)
        return round(statistics.median(raw / ours for raw, ours in pairs), 3)

    return {
        "megabytes": MEGABYTES,
        "raw_mb_per_s": round(MEGABYTES / statistics.median(seconds["raw"])),
        "ddplaunch_mb_per_s": round(MEGABYTES / statistics.median(seconds["named"])),
        "ratio": share_of_raw("named"),
        "ratio_from_any_sender": share_of_raw("any"),
    }


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
