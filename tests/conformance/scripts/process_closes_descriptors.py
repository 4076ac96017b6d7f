"""Files that are opened after closing every other descriptor hold only what the script wrote."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
dist.destroy_process_group()
os.closerange(3, 1024)
files = [open(f"part-{os.environ['RANK']}-{index}.txt", "w") for index in range(24)]
for step in range(10):
    for file in files:
        print(torch.tensor(step).item(), file=file, flush=True)
    time.sleep(0.2)
