"""A script with four mistakes: no device, NCCL whatever there is, a fixed port, an early exit."""

import os

import torch.distributed as dist

rank, world_size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = "localhost", "12345"
dist.init_process_group("nccl", rank=rank, world_size=world_size)
dist.barrier()
print(f"rank {rank} is through")
if rank == 0:
    dist.destroy_process_group()
