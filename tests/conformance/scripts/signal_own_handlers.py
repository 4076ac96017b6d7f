"""The script's handlers for TERM, USR1 and ALRM each run once, and survive the group's start."""

import os
import signal
import time

import torch.distributed as dist

seen = []
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM):
    signal.signal(number, lambda number, frame: seen.append(signal.Signals(number).name))

dist.init_process_group("gloo")
os.kill(os.getpid(), signal.SIGTERM)
os.kill(os.getpid(), signal.SIGUSR1)
signal.setitimer(signal.ITIMER_REAL, 0.1)
while len(seen) < 3:
    time.sleep(0.05)
dist.barrier()
print(f"rank {dist.get_rank()} handled {sorted(seen)}\n", end="")
dist.destroy_process_group()
