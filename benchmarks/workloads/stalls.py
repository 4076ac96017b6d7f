"""Print the time of the last collective. Then rank 1 sticks, with the interpreter lock held."""

import ctypes
import time

import torch.distributed as dist

dist.barrier()
if dist.get_rank() == 1:
    print(time.time())
    ctypes.PyDLL(None).sleep(600)
dist.barrier()
