"""A suspended generator runs its finally block when Python ends."""

import os

import torch


def batches(log):
    position = 0
    try:
        while True:
            position += 1
            yield torch.full((2,), position)
    finally:
        log.write(f"stopped at {position}\n")
        log.close()


stream = batches(open(f"position-{os.environ['RANK']}.txt", "w"))
next(stream)
next(stream)
