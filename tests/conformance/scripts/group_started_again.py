"""A script may destroy its group and start another on the launcher's store."""

import torch
import torch.distributed as dist


def run_fold(fold):
    total = torch.tensor(fold + dist.get_rank())
    dist.all_reduce(total)
    print(f"fold {fold} rank {dist.get_rank()} has {total.item()}\n", end="")
    dist.barrier()
    dist.destroy_process_group()
    assert not dist.is_initialized()


dist.init_process_group("gloo")
run_fold(0)

# Under torchrun, a second group without a prefix may read the addresses of the first.
store, rank, size = next(dist.rendezvous("env://"))
dist.init_process_group("gloo", store=dist.PrefixStore("again", store), rank=rank, world_size=size)
run_fold(1)
