"""A rank may use mp.spawn for workers that join no group."""

from pathlib import Path

import torch.distributed as dist
import torch.multiprocessing as mp


def tokenise(index, text):
    Path(f"shard-{index}.txt").write_text(text.split()[index])


if __name__ == "__main__":
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        mp.spawn(tokenise, args=("first second",), nprocs=2)
    dist.barrier()
    print(
        f"rank {dist.get_rank()} reads {Path(f'shard-{dist.get_rank()}.txt').read_text()}\n", end=""
    )
    dist.destroy_process_group()
