"""A script may give its ranks other numbers than the launcher did."""

import os

import torch
import torch.distributed as dist

given, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", rank=size - 1 - given, world_size=size)
source = torch.tensor(given)
dist.broadcast(source, src=0)
print(f"process {given} is rank {dist.get_rank()} and heard from process {source.item()}\n", end="")
dist.barrier()
dist.destroy_process_group()
