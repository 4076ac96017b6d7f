"""A failing rank finishes a slow save in its finally block while its peer waits."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1:
    dist.barrier()
else:
    try:
        raise RuntimeError("the loss diverged")
    finally:
        time.sleep(4)
        torch.save(torch.arange(3), "rescue.pt")
