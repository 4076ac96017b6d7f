"""A replacement for sys.stdout sees what exit handlers print, and is flushed at the end."""

import atexit
import os
import sys

import torch


class Tee:
    def __init__(self, path):
        self.terminal, self.file, self.pending = sys.stdout, open(path, "w"), ""

    def write(self, text):
        self.pending += text

    def flush(self):
        for stream in (self.terminal, self.file):
            stream.write(self.pending)
            stream.flush()
        self.pending = ""


sys.stdout = Tee(f"out-{os.environ['RANK']}.log")
atexit.register(print, "goodbye")
print("sum", torch.ones(3).sum().item())
