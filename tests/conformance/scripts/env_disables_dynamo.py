"""Dynamo's variables take effect when they are set after torch is imported."""

import os

import torch

os.environ["TORCHDYNAMO_DISABLE"] = "1"
os.environ["TORCHDYNAMO_VERBOSE"] = "1"


@torch.compile(backend="eager")
def is_compiled():
    return torch.compiler.is_compiling()


print(f"compiled={is_compiled()} verbose={torch._dynamo.config.verbose}\n", end="")
