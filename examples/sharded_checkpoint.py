"""Survive the time limit with a sharded model, which torch.distributed.checkpoint has to save.

    ddplaunch --nproc-per-node 2 examples/sharded_checkpoint.py FOLDER STEPS      # torch 2.6+

Each save goes to a new folder. Its .metadata file is written last, and so marks it as whole.
"""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import ddplaunch

folder, steps = Path(sys.argv[1]), int(sys.argv[2])
ctx = ddplaunch.init(defer_term=True)
torch.manual_seed(0)
mesh = torch.distributed.init_device_mesh(ctx.device.type, (ctx.world_size,))
model = fully_shard(torch.nn.Linear(16, 16, device=ctx.device), mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())

done = max((int(file.parent.name) for file in folder.glob("*/.metadata")), default=0)
if done:
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder / str(done))
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)

for step in range(done + 1, steps + 1):
    draw = torch.Generator().manual_seed(step * ctx.world_size + ctx.rank)
    inputs = torch.randn(32, 16, generator=draw).to(ctx.device)
    optimizer.zero_grad()
    (loss := torch.nn.functional.mse_loss(model(inputs), inputs)).backward()
    optimizer.step()
    if ctx.is_main:
        print(f"step {step} loss {loss.item()}")
    if ctx.should_stop() or step == steps:  # True on every rank at once, as a collective needs
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / str(step))
        if step < steps:
            ctx.requeue()
