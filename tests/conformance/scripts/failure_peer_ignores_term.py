"""A rank that ignores SIGTERM finishes a save of four seconds after its peer has failed."""

import os
import signal
import time
from pathlib import Path

if os.environ["RANK"] == "1":
    while not Path("checkpoint.txt").exists():
        time.sleep(0.05)
    raise RuntimeError("the loss diverged")

signal.signal(signal.SIGTERM, signal.SIG_IGN)
with open("checkpoint.txt", "w") as file:
    for shard in range(4):
        time.sleep(1)
        print("shard", shard, file=file)
