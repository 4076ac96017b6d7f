"""Random numbers that an installed package draws on import differ between ranks."""

import torch
import torch.distributed as dist

import runs

dist.init_process_group("gloo")
both = [torch.zeros(2, dtype=torch.int64) for _ in range(2)]
dist.all_gather(both, torch.tensor([runs.NAME, runs.TOKEN]))
print(f"differ {(both[0] != both[1]).tolist()}\n", end="")
dist.barrier()
dist.destroy_process_group()
