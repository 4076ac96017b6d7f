"""os._exit(0) is a success that keeps printed lines and skips the exit handlers."""

import atexit
import os

import torch

atexit.register(print, "this handler must not run")
print(f"rank {os.environ['RANK']} leaves with {torch.ones(1)}\n", end="")
os._exit(0)
