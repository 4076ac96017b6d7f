"""Compiled code that reads variables as it loads sees the script's and the rank's values."""

import os

import torch

os.environ["CODEC_MAX_FRAMES"] = "64"

import codec

print(f"frames {codec.MAX_FRAMES} shard {codec.SHARD} {torch.ones(1)}\n", end="")
