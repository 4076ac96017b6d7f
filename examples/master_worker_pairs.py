"""Three masters share GPU 0, and each is paired with a worker that has a GPU to itself.

    python examples/master_worker_pairs.py      # on the CPU, unless there are four GPUs

The world uses Gloo, since NCCL refuses a shared GPU. Each pair uses NCCL.
"""

import torch
import torch.distributed as dist

import ddplaunch

PAIRS = 3


def work(rank: int, scale: float) -> str:
    ctx = ddplaunch.init()
    master, worker = rank % PAIRS, rank % PAIRS + PAIRS
    pair = ddplaunch.group([master, worker])

    task = torch.tensor([master + 1.0 if rank == master else 0.0], device=ctx.device)
    dist.broadcast(task, src=master, group=pair)
    answer = task * scale if rank == worker else torch.zeros_like(task)
    dist.broadcast(answer, src=worker, group=pair)
    return f"rank {rank} on {ctx.device} has {answer.item()}, by {dist.get_backend(pair)}"


if __name__ == "__main__":
    devices = [0, 0, 0, 1, 2, 3] if torch.cuda.device_count() >= 4 else ["cpu"] * 6
    print(*ddplaunch.spawn(work, 10.0, nproc=6, devices=devices), sep="\n")
