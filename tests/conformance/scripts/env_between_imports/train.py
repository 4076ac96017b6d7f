"""A variable set between two imports reaches the package that is imported second."""

import os

import torch

os.environ["IMAGELIB_MAX_WIDTH"] = "4096"

import imagelib

print(f"width {imagelib.MAX_WIDTH} {torch.ones(1)}\n", end="")
