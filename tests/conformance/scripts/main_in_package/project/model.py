import torch

WEIGHTS = torch.ones(2)
