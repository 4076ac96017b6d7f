"""A tqdm folder beside the script loads in each rank, although torch imports it first."""

import os

import torch
import tqdm

print(
    f"rank {os.environ['RANK']} quiet={tqdm.QUIET} shared={torch.hub.tqdm is tqdm.tqdm}\n", end=""
)
