"""Survive the time limit with a model that FSDP2 has sharded.

    ddplaunch --nproc-per-node 2 examples/sharded_checkpoint.py FOLDER EPOCHS      # torch 2.6+

resumable() saves it with torch.distributed.checkpoint, each rank writing its own shards.
"""

import sys

import torch
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import ddplaunch

folder, epochs = sys.argv[1], int(sys.argv[2])
ctx = ddplaunch.init()
torch.manual_seed(0)
mesh = torch.distributed.init_device_mesh(ctx.device.type, (ctx.world_size,))
model = fully_shard(torch.nn.Linear(16, 16, device=ctx.device), mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())
data = torch.randn(256, 16)
loader = DataLoader(data, batch_size=32, sampler=DistributedSampler(data))

for step in ddplaunch.resumable(loader, folder, epochs, model=model, optimizer=optimizer):
    inputs = step.batch.to(ctx.device)
    optimizer.zero_grad()
    (loss := torch.nn.functional.mse_loss(model(inputs), inputs)).backward()
    optimizer.step()
    if ctx.is_main:
        print(f"step {step.number} loss {loss.item()}")
