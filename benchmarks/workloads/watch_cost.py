"""Print the watch thread's CPU time as a share of the run's, over DDP steps of 10 ms."""

import threading
import time

import torch
import torch.distributed as dist

(watch,) = [thread for thread in threading.enumerate() if thread.name == "ddplaunch-watch"]
clock = time.pthread_getcpuclockid(watch.ident)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
began, used = time.perf_counter(), time.clock_gettime(clock)
for _ in range(1500):
    until = time.perf_counter() + 0.009
    while time.perf_counter() < until:
        pass  # with the interpreter lock held, so all that the thread takes is the step's loss
    model(torch.ones(8)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
if dist.get_rank() == 0:
    print((time.clock_gettime(clock) - used) / (time.perf_counter() - began))
