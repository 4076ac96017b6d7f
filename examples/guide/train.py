"""The project of docs/guide.md. It fits a line, and knows only two optimizers."""

import argparse

import torch

import ddplaunch

OPTIMIZERS = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}

parser = argparse.ArgumentParser()
parser.add_argument("--optimizer", default="adam")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--out", required=True)
args = parser.parse_args()

ctx = ddplaunch.init()
torch.manual_seed(0)
points = torch.randn(256, 4)
sampler = torch.utils.data.DistributedSampler(points)
loader = torch.utils.data.DataLoader(points, batch_size=8, sampler=sampler)
model = ctx.wrap(torch.nn.Linear(4, 1))
optimizer = OPTIMIZERS[args.optimizer](model.parameters(), lr=0.01)

for step in ddplaunch.resumable(loader, args.out, args.epochs, model=model, optimizer=optimizer):
    batch = step.batch.to(ctx.device)
    loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if ctx.is_main:
    print(f"final weight {model.module.weight.mean():.4f}")
