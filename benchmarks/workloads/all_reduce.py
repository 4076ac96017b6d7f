"""One all-reduce, as a script for torchrun. With `hold`, it then waits to be measured."""

import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
assert total.item() == dist.get_world_size()
print(f"stepped {time.time()}\n", end="", flush=True)
if "hold" in sys.argv:
    print("holding", flush=True)
    time.sleep(600)
dist.destroy_process_group()
