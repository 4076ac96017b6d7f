"""A trainer that only the last garbage collection frees still saves in its __del__."""

import gc
import os

import torch


class Trainer:
    def __init__(self):
        self.path = f"last-{os.environ['RANK']}.pt"
        self.state = {"step": 0, "weights": torch.arange(4.0)}
        self.hooks = {"step": self.step}

    def step(self):
        self.state["step"] += 1

    def __del__(self):
        torch.save(self.state, self.path)


gc.collect()
Trainer().step()
