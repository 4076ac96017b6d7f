"""Print the mean time of so many DDP steps of 10 ms, and by how many kB the rank grew in them."""

import sys
import time

import psutil
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
layers = [part for _ in range(8) for part in (torch.nn.Linear(64, 64), torch.nn.Tanh())]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
steps, data = int(sys.argv[1]), torch.randn(3200, 64)
sampler = torch.utils.data.DistributedSampler(data)
loader = torch.utils.data.DataLoader(data, 16, sampler=sampler)
began, sizes = time.perf_counter(), []
for epoch in range(steps // len(loader)):
    sampler.set_epoch(epoch)
    for batch in loader:
        until = time.perf_counter() + 0.008
        while time.perf_counter() < until:
            pass
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    sizes.append(psutil.Process().memory_info().rss >> 10)
if dist.get_rank() == 0:
    print((time.perf_counter() - began) / steps, sizes[-1] - sizes[4])
