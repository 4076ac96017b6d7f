"""What an installed package prints, writes and registers on import happens once for each rank."""

import torch

import simulator

print(f"reward {torch.ones(1)}\n", end="")
