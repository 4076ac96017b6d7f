"""A package that is run with -m loads in each rank, and can use relative imports."""

import os
import sys

from . import RANK, model

print(f"rank {RANK} {model.WEIGHTS} {__name__} {__spec__.name} {__package__}\n", end="")
print(f"{os.path.relpath(sys.argv[0])} {sys.argv[1:]} {os.path.relpath(sys.path[0])}\n", end="")
