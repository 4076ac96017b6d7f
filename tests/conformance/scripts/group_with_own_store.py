"""A script may start its group on a TCPStore of its own, and keep values there."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

rank, port_file = int(os.environ["RANK"]), Path("port")
if rank == 0:
    store = dist.TCPStore("127.0.0.1", 0, 2, is_master=True, wait_for_workers=False)
    store.set("run", "baseline")
    Path("port.tmp").write_text(str(store.port))
    Path("port.tmp").rename(port_file)
else:
    while not port_file.exists():
        time.sleep(0.05)
    store = dist.TCPStore("127.0.0.1", int(port_file.read_text()), 2)
    port_file.unlink()

dist.init_process_group("cpu:gloo", store=store, rank=rank, world_size=2)
total = torch.ones(1)
dist.all_reduce(total)
print(f"rank {rank} of {store.get('run')} has {total}\n", end="")
dist.barrier()
dist.destroy_process_group()
