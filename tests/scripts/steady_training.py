"""DDP whose steps mostly sleep, as on a GPU. Rank 0 alone evaluates and saves.

`slow` makes the last rank 30% slower, until a file `enough` appears. A number is the seconds.
"""

import itertools
import os
import sys
import time

import torch
import torch.distributed as dist

slow, rank = sys.argv[1] == "slow", dist.get_rank()
until = time.monotonic() + (600 if slow else float(sys.argv[1]))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in itertools.count(1):
    time.sleep(0.08 * (1.3 if slow and rank == dist.get_world_size() - 1 else 1))
    model(torch.ones(8)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 50 == 0:
        if rank == 0:
            time.sleep(10 if step % 500 == 0 and not slow else 1)
            torch.save(model.state_dict(), "model.pt")
        enough = torch.tensor(float(os.path.exists("enough") or time.monotonic() > until))
        dist.all_reduce(enough)
        if enough:
            break
