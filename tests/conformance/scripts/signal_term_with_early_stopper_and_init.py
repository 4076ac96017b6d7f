"""SIGTERM ends a script that calls ddplaunch.init() but only its own should_stop()."""

import os
import signal
import time

import torch.distributed as dist

import ddplaunch


class Patience:
    def should_stop(self, epoch):
        return epoch >= 30


ddplaunch.init()
dist.barrier()
patience, epoch = Patience(), 0
if dist.get_rank() == 0:
    print("training\n", end="")
    os.kill(os.getpid(), signal.SIGTERM)
    while not patience.should_stop(epoch):
        epoch += 1
        time.sleep(0.1)
    print("outlived the signal\n", end="")
