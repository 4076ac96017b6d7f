"""Rank 1 prints the time and raises. The others ignore TERM, and wait for one another."""

import signal
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
signal.signal(signal.SIGTERM, signal.SIG_IGN)
dist.barrier()
if dist.get_rank() == 1:
    print(time.time(), flush=True)
    raise RuntimeError("on purpose")
dist.recv(torch.ones(1), 0 if dist.get_rank() else 2)
