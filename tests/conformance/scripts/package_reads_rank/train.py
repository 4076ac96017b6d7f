"""An installed package that reads the rank and the process id on import gets each rank's own."""

import os

import ranklog
import torch

print(f"logger of rank {ranklog.RANK} own={os.getpid() == ranklog.PID} {torch.ones(1)}\n", end="")
