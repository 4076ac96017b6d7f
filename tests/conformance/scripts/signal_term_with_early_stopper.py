"""SIGTERM ends a script that has its own should_stop() and never reaches ddplaunch.init()."""

import os
import signal
import sys
import time


class Patience:
    def should_stop(self, epoch):
        return epoch >= 30


if "--managed" in sys.argv:
    import ddplaunch

    ddplaunch.init()

if os.environ["RANK"] == "0":
    patience, epoch = Patience(), 0
    print("training\n", end="")
    os.kill(os.getpid(), signal.SIGTERM)
    while not patience.should_stop(epoch):
        epoch += 1
        time.sleep(0.1)
    print("outlived the signal\n", end="")
