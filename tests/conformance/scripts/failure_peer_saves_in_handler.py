"""A SIGTERM handler may wait four seconds for a child that saves, after the peer has failed."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path


def save_and_leave(number, frame):
    subprocess.run("sleep 4 && cp local.txt uploaded.txt", shell=True, check=True)
    print("the upload is complete\n", end="")
    sys.exit(0)


if os.environ["RANK"] == "1":
    while not Path("local.txt").exists():
        time.sleep(0.05)
    raise RuntimeError("the loss diverged")

signal.signal(signal.SIGTERM, save_and_leave)
Path("local.txt").write_text("weights")
while True:
    time.sleep(0.1)
