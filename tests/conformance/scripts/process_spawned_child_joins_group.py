"""A spawned child joins the launcher's group in place of its parent."""

import multiprocessing
import sys


def trial():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method="env://")
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    print(f"child {dist.get_rank()} has {total.item()}\n", end="")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=trial)
    child.start()
    child.join()
    sys.exit(child.exitcode)
