"""HF_HOME, set for each rank before transformers is imported, decides where the cache is."""

import os

import torch

os.environ["HF_HOME"] = f"cache-{os.environ['RANK']}"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["TRANSFORMERS_VERBOSITY"] = "error"

import transformers
from huggingface_hub import constants

print(f"{constants.HF_HOME} offline={constants.HF_HUB_OFFLINE} {torch.ones(1)}\n", end="")
print(f"verbosity {transformers.logging.get_verbosity()}\n", end="")
