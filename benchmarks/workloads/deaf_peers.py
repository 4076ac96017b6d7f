"""Rank 1 prints the time and raises. The others ignore TERM, so they have to be killed."""

import signal
import time

import torch.distributed as dist

dist.init_process_group("gloo")
signal.signal(signal.SIGTERM, signal.SIG_IGN)
dist.barrier()
if dist.get_rank() == 1:
    print(time.time(), flush=True)
    raise RuntimeError("on purpose")
time.sleep(600)
