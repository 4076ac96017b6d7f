"""Seeded DataLoader workers give the same shuffled and augmented batches in each epoch."""

import os
import random

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Noisy(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([index, random.randrange(100), torch.randint(100, ()).item()])


rank = int(os.environ["RANK"])
torch.manual_seed(rank)
sampler = DistributedSampler(Noisy(), num_replicas=2, rank=rank)
loader = DataLoader(Noisy(), 2, sampler=sampler, num_workers=2, persistent_workers=True)
for epoch in range(2):
    sampler.set_epoch(epoch)
    print(f"rank {rank} epoch {epoch} {[batch.tolist() for batch in loader]}\n", end="")
