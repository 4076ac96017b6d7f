"""Settings that os.environ.update takes from a dict reach torch and other packages."""

import json
import os

settings = json.loads('{"TRACKER_MODE": "offline", "TORCH_LOGS": "+dynamo"}')
os.environ.update(settings)

import logging

import torch
import tracker

print(f"{tracker.MODE} level {logging.getLogger('torch._dynamo').level} {torch.ones(1)}\n", end="")
