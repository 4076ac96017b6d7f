"""init_process_group takes all of its arguments by position, and the backend in capitals."""

import os

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
dist.init_process_group("GLOO", "env://", None, 2, rank, None)
total = torch.ones(1)
dist.all_reduce(total)
print(f"rank {rank} has {total} from {dist.get_backend()}\n", end="")
dist.barrier()
dist.destroy_process_group()
