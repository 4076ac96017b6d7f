"""Forked and spawned pools find the classes and functions of the main script."""

import multiprocessing
from dataclasses import dataclass


@dataclass
class Sample:
    value: int


def square(sample):
    return Sample(sample.value**2)


if __name__ == "__main__":
    import torch

    print(f"start method {multiprocessing.get_start_method(allow_none=True)}\n", end="")
    samples = [Sample(value) for value in torch.arange(3).tolist()]
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(f"{method} {pool.map(square, samples)}\n", end="")
