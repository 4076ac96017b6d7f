"""Joining every other thread returns, also after ddplaunch.init() and a collective."""

import threading
import time

import torch.distributed as dist

import ddplaunch

ddplaunch.init()
dist.barrier()
threading.Thread(target=time.sleep, args=[0.2]).start()
for thread in threading.enumerate():
    if thread is not threading.current_thread():
        thread.join()
print(f"rank {dist.get_rank()} has {threading.active_count()} thread\n", end="")
dist.barrier()
