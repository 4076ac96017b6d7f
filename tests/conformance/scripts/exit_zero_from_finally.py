"""A finally block that calls sys.exit(0) through a slow function makes the job succeed."""

import sys
import time

import torch.distributed as dist


def shut_down():
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(4)
    print(f"rank {rank} has synced its results\n", end="")
    sys.exit(0)


dist.init_process_group("gloo")
try:
    raise EOFError("the data has run out")
finally:
    shut_down()
