"""A failing rank finishes a slow save in an atexit handler while its peer waits."""

import atexit
import time

import torch
import torch.distributed as dist


def rescue():
    time.sleep(4)
    torch.save(torch.arange(3), "rescue.pt")


dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 0:
    atexit.register(rescue)
    raise RuntimeError("the loss diverged")
dist.barrier()
