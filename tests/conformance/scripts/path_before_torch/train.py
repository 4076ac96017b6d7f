"""A folder put on sys.path before torch supplies tqdm to both the script and torch."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "third_party"))

import torch
import tqdm

print(f"tqdm {tqdm.__version__} shared={torch.hub.tqdm is tqdm.tqdm}\n", end="")
