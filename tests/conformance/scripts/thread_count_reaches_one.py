"""A script that waits until it has only its main thread goes on."""

import threading
import time

import torch

threading.Thread(target=lambda: torch.ones(8).sum()).start()
while threading.active_count() > 1:
    time.sleep(0.05)
print(f"left: {[thread.name for thread in threading.enumerate()]}\n", end="")
