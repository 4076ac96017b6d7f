"""Rank 0 prepares a file while the others wait in a barrier; then all of them use it.

    sbatch --gpus-per-node=2 --wrap "ddplaunch examples/barrier_one_node.py"
    ddplaunch --nproc-per-node 2 --device cpu examples/barrier_one_node.py

init() sets the device before the group starts, and picks a backend and a free port.
"""

from pathlib import Path

import torch
import torch.distributed as dist

import ddplaunch

prepared = Path("prepared.pt")

with ddplaunch.init() as ctx:
    if ctx.is_main:
        torch.save(torch.arange(100), prepared)
    dist.barrier()

    total = torch.load(prepared)[ctx.rank :: ctx.world_size].sum().to(ctx.device)
    dist.all_reduce(total)
    print(f"rank {ctx.rank} on {ctx.device} passed the barrier; the sum is {total.item()}")

    dist.barrier()  # every rank makes every collective call: rank 0 may not skip this one
    if ctx.is_main:
        prepared.unlink()
