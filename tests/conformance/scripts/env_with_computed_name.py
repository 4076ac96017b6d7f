"""Thread limits that a loop sets before torch is imported take effect."""

import os

for library in ("omp", "mkl"):
    os.environ[f"{library.upper()}_NUM_THREADS"] = "2"

import torch

print(f"threads {torch.get_num_threads()}\n", end="")
