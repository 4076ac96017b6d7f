"""Own modules with the names of well-known ones load in each rank, after torch."""

import torch

import datasets
import sched
import transformers
import utils

for module in (datasets, sched, transformers, utils):
    print(f"{module.WHOSE} {torch.zeros(1)}\n", end="")
