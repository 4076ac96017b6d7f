"""Rank 1 is killed in the first attempt. Prints when, and when the next has all-reduced."""

import os
import signal
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    if dist.get_rank() == 1:
        print(f"died {time.time()}", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()
elif dist.get_rank() == 0:
    print(f"recovered {time.time()}", flush=True)
dist.barrier()
