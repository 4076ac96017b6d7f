"""Ranks that set no seed draw different numbers from every generator."""

import random

import numpy as np
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
draws = [random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()]
both = [torch.zeros(3, dtype=torch.float64) for _ in range(2)]
dist.all_gather(both, torch.tensor(draws, dtype=torch.float64))
print(f"differ {(both[0] != both[1]).tolist()}\n", end="")
dist.barrier()
dist.destroy_process_group()
