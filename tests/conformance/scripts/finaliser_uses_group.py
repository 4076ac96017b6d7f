"""A __del__ that runs in the last garbage collection can still use and destroy the group."""

import gc

import torch.distributed as dist


class Session:
    def __init__(self):
        dist.init_process_group("gloo")
        self.callbacks = [self.run]

    def run(self):
        dist.barrier()

    def __del__(self):
        print(f"rank {dist.get_rank()} of {dist.get_world_size()} closes\n", end="")
        dist.destroy_process_group()


session = Session()
session.run()
gc.collect()
del session
