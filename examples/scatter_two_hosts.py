"""Broadcast and scatter between hosts, whatever other interfaces they have. On each host:

    ddplaunch --nproc_per_node=1 --nnodes=2 --rdzv_id=456 --rdzv_backend=c10d \
        --rdzv_endpoint=HOST:12345 examples/scatter_two_hosts.py

HOST is either of the two. On one machine: ddplaunch --nproc-per-node 2 --device cpu ...
"""

import torch
import torch.distributed as dist

import ddplaunch

ctx = ddplaunch.init()

scale = torch.tensor([10.0 if ctx.is_main else 0.0], device=ctx.device)
dist.broadcast(scale, src=0)

pieces = None
if ctx.is_main:
    pieces = list(torch.arange(2.0 * ctx.world_size, device=ctx.device).chunk(ctx.world_size))
piece = torch.empty(2, device=ctx.device)
dist.scatter(piece, pieces, src=0)

print(f"rank {ctx.rank} got {(scale * piece).tolist()} over {ctx.interface}")
