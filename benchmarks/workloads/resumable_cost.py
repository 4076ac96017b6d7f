"""Print what resumable() adds to a step of a plain loop, as a share of 10 ms."""

import sys
import tempfile
import time

import torch
from torch.utils.data import DataLoader

import ddplaunch

STEPS, STEP_S = 2000, 0.01

ctx = ddplaunch.init()
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
loader = DataLoader(torch.zeros(STEPS + 1, 4), num_workers=int(sys.argv[1]))


def seconds_a_step(steps):
    """The steps do no work, since the noise of real work would hide the difference."""
    times = []
    for _ in steps:
        optimizer.step()
        times.append(time.perf_counter())
    return (times[-1] - times[0]) / STEPS


folder = ctx.store.compare_set("folder", "", tempfile.mkdtemp()).decode()
plain = seconds_a_step(loader)
followed = seconds_a_step(ddplaunch.resumable(loader, folder, optimizer=optimizer))
if ctx.is_main:
    print((followed - plain) / STEP_S)
