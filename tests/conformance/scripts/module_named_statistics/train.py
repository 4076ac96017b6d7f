"""Each rank imports the project's statistics.py for itself, before torch."""

import statistics
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
for _ in range(10):
    dist.all_reduce(torch.ones(1))
    time.sleep(0.1)
print(f"rank {dist.get_rank()} has the statistics of rank {statistics.RANK}\n", end="")
dist.barrier()
dist.destroy_process_group()
