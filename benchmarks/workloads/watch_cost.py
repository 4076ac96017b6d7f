"""Print the monitor thread's CPU time as a share of the run's, over DDP steps of 10 ms."""

import os
import time

import torch
import torch.distributed as dist

(monitor,) = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
dist.init_process_group("gloo")


def used_s():
    with open(f"/proc/self/task/{monitor}/schedstat") as statistics:
        return int(statistics.read().split()[0]) / 1e9


model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
began, used = time.perf_counter(), used_s()
for _ in range(1500):
    until = time.perf_counter() + 0.009
    while time.perf_counter() < until:
        pass  # with the interpreter lock held, so all that the thread takes is the step's loss
    model(torch.ones(8)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
if dist.get_rank() == 0:
    print((used_s() - used) / (time.perf_counter() - began))
