"""A zip file runs as the script, and may start the group itself."""

import os
import sys

import torch.distributed as dist

import settings

dist.init_process_group("gloo")
print(
    f"rank {dist.get_rank()} epochs {settings.EPOCHS} {sys.argv} {os.path.relpath(__file__)}\n",
    end="",
)
dist.barrier()
dist.destroy_process_group()
