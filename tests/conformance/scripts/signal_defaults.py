"""A script that chains to earlier handlers finds Python's defaults, and no blocked signal."""

import os
import signal
import time

import torch

for name in ("SIGTERM", "SIGHUP", "SIGALRM", "SIGCHLD", "SIGPIPE"):
    print(f"{name} {signal.getsignal(getattr(signal, name))!r}\n", end="")
print(
    f"blocked {signal.pthread_sigmask(signal.SIG_BLOCK, [])} wakeup {signal.set_wakeup_fd(-1)}\n",
    end="",
)

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(60)
except KeyboardInterrupt:
    print(f"interrupted at {torch.zeros(1)}\n", end="")
