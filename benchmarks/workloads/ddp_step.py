"""One DDP and AdamW step. With a number, that many more, and their mean time in seconds."""

import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
optimizer = torch.optim.AdamW(model.parameters())


def step(batch):
    optimizer.zero_grad()
    model(torch.ones(batch, 256)).square().mean().backward()
    optimizer.step()


step(8)
if sys.argv[1:]:
    steps, began = int(sys.argv[1]), time.perf_counter()
    for _ in range(steps):
        step(2048)
    if dist.get_rank() == 0:
        print((time.perf_counter() - began) / steps)
else:
    print(f"stepped {time.time()}\n", end="", flush=True)
dist.destroy_process_group()
