"""Ranks may meet through a file."""

import os
from pathlib import Path

import torch
import torch.distributed as dist

rank, meeting = int(os.environ["RANK"]), Path("meeting").absolute()
dist.init_process_group("gloo", init_method=meeting.as_uri(), rank=rank, world_size=2)
total = torch.ones(1)
dist.all_reduce(total)
print(f"rank {rank} has {total}\n", end="")
dist.barrier()
dist.destroy_process_group()
meeting.unlink(missing_ok=True)
