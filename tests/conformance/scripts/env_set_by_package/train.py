"""Variables that an installed package sets before torch is imported take effect."""

import logging

import cluster_defaults
import torch

print(
    f"threads {torch.get_num_threads()} level {logging.getLogger('torch._dynamo').level}\n", end=""
)
