"""A .pth file that site.addsitedir reads before torch decides which tqdm is loaded."""

import site

site.addsitedir("extras")

import torch
import tqdm

print(f"tqdm {tqdm.__version__} shared={torch.hub.tqdm is tqdm.tqdm}\n", end="")
