"""A script that can also start its own ranks runs when that branch is not taken."""

import argparse

import torch.distributed as dist
import torch.multiprocessing as mp


def worker(rank=-1, size=-1):
    dist.init_process_group("gloo", rank=rank, world_size=size)
    print(f"trained as rank {dist.get_rank()}\n", end="")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--gpus", type=int, default=0)
    if gpus := parser.parse_args().gpus:
        mp.spawn(worker, args=(gpus,), nprocs=gpus)
    else:
        worker()
