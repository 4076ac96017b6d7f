"""A helper module that changes sys.path before torch decides which tqdm is loaded."""

import _init_paths

import torch
import tqdm

print(f"tqdm {tqdm.__version__} shared={torch.hub.tqdm is tqdm.tqdm}\n", end="")
