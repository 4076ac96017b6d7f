"""Lightning's rank_zero_only runs on one rank before any Trainer exists."""

import os

from lightning.pytorch.utilities import rank_zero_only


@rank_zero_only
def announce():
    print(f"announced by rank {os.environ['RANK']}\n", end="")


announce()
print(f"rank {os.environ['RANK']} is {rank_zero_only.rank} to Lightning\n", end="")
