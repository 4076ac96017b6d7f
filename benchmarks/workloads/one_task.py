"""One DDP and AdamW step, as a task of a sweep. It needs no launcher, and exits normally."""

import torch
import torch.distributed as dist


def train(*_):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(8, 256)).square().mean().backward()
    optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    train()
