"""A folder put on sys.path after torch supplies packages that torch has not yet loaded."""

import sys

import torch

sys.path.insert(0, "third_party")

import sympy
import yaml

print(f"sympy {sympy.__version__} yaml {yaml.__version__} {torch.ones(1)}\n", end="")
