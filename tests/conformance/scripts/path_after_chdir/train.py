"""After os.chdir, imports and relative paths see the new folder of their own rank."""

import os

import torch

folder = f"run-{os.environ['RANK']}"
os.mkdir(folder)
os.chdir(folder)

import run_folder

torch.save(torch.arange(3), "weights.pt")
print(f"imported in {os.path.basename(run_folder.START)}\n", end="")
