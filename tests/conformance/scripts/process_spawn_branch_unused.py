"""A script that can also start its own ranks runs when that branch is not taken."""

import os

import torch.distributed as dist
import torch.multiprocessing as mp


def worker(rank, size):
    dist.init_process_group("gloo", rank=rank, world_size=size)
    print(f"trained as rank {dist.get_rank()}\n", end="")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        worker(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    else:
        mp.spawn(worker, args=(2,), nprocs=2)
