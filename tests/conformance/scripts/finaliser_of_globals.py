"""Objects in globals and in a torch module write their last lines when Python ends."""

import os

import torch


class Metrics:
    def __init__(self, name):
        self.file = open(f"{name}-{os.environ['RANK']}.csv", "w")
        self.rows = []

    def __del__(self):
        self.file.write("\n".join(self.rows))
        self.file.close()


metrics = Metrics("global")
metrics.rows.append("loss,0.5")
model = torch.nn.Linear(2, 2)
model.metrics = Metrics("module")
model.metrics.rows.append("norm,1.5")
