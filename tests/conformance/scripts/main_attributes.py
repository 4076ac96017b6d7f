"""The script sees the same __main__, arguments, path and streams as under python -u."""

import os
import sys

import torch

print(f"name {__name__} spec {__spec__} package {__package__} argv {sys.argv}\n", end="")
print(f"file {os.path.relpath(__file__)} absolute={os.path.isabs(__file__)}\n", end="")
print(f"first path {os.path.relpath(sys.path[0])} absolute={os.path.isabs(sys.path[0])}\n", end="")
print(f"other paths {sys.path[1:]}\n", end="")
print(
    f"registered={vars(sys.modules['__main__']) is globals()} globals {sorted(globals())}\n", end=""
)
print(f"loader {type(__loader__).__name__} builtins {type(__builtins__).__name__}\n", end="")
print(f"unbuffered={sys.stdout.write_through} {torch.ones(1)}\n", end="")
