"""Seeded generators give the same numbers after the group and an optimizer are made."""

import os
import random

import numpy as np
import torch
import torch.distributed as dist

seed = 42 + int(os.environ["RANK"])
random.seed(seed)
np.random.seed(seed)
torch.manual_seed(seed)

dist.init_process_group("gloo")
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.AdamW(model.parameters())
model(torch.randn(2)).sum().backward()
optimizer.step()
print(f"seed {seed}: {random.random()} {np.random.rand()} {torch.rand(1).item()}\n", end="")
dist.barrier()
dist.destroy_process_group()
