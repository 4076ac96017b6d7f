"""The script's sys.excepthook gets the error, with only the script's frames in its traceback."""

import os
import sys
import traceback

import torch


def log_crash(kind, error, frames):
    names = [frame.name for frame in traceback.extract_tb(frames)]
    with open("crash.log", "a") as file:
        print(kind.__name__, error, names, file=file)


def train():
    raise FloatingPointError(f"the loss is {torch.tensor(float('nan')).item()}")


sys.excepthook = log_crash
if os.environ["RANK"] == "0":
    train()
