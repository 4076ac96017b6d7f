"""Training with DistributedDataParallel ends with the same weights, bit for bit."""

import torch
import torch.distributed as dist
from torch import nn


def main():
    torch.manual_seed(dist.get_rank())
    layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.ReLU(), nn.Linear(8, 1))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(20):
        inputs = torch.randn(16, 4)
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.save(layers.state_dict(), f"weights-{dist.get_rank()}.pt")
    print(f"rank {dist.get_rank()} loss {loss.item()}\n", end="")
    dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
