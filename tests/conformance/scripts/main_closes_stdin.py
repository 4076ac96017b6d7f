"""Standard input is at its end, and a file that takes over its descriptor is left alone."""

import os
import sys

import torch

print(f"read {sys.stdin.read()!r} terminal={sys.stdin.isatty()}\n", end="")
sys.stdin.close()
os.close(0)
with open(f"result-{os.environ['RANK']}.txt", "w") as file:
    print(torch.ones(1), file=file)
