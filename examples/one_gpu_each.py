"""Two hosts with one GPU each: the ranks are 0 and 1, yet each one's device is cuda:0. On each:

    ddplaunch --nnodes 2 --rdzv-endpoint HOST:12345 examples/one_gpu_each.py

The rank picks the data. It never picks the device: ctx.device and ctx.wrap do that.
"""

import torch

import ddplaunch

ctx = ddplaunch.init()
model = ctx.wrap(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

inputs = torch.linspace(-1, 1, 64)[ctx.rank :: ctx.world_size, None].to(ctx.device)
for _ in range(50):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(inputs), 3 * inputs + 2).backward()
    optimizer.step()

line = model.module
print(
    f"rank {ctx.rank} (local rank {ctx.local_rank}) on {ctx.device} "
    f"learned y = {line.weight.item():.3f} x + {line.bias.item():.3f}"
)
