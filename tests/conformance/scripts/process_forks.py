"""Forked children may exit or raise in the ordinary way without failing their rank."""

import atexit
import os
import sys

import torch

role = "parent"
atexit.register(lambda: print(f"the {role} ends\n", end=""))

for job in ("exits", "raises", "returns"):
    if os.fork() == 0:
        role = f"child that {job}"
        if job == "exits":
            sys.exit(3)
        if job == "raises":
            raise ValueError("this sample is corrupt")
        break
    print(f"{job}: status {os.waitstatus_to_exitcode(os.wait()[1])} {torch.ones(1)}\n", end="")
