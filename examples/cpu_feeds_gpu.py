"""CPU ranks tokenise text and send it to rank 0, which runs the model on its GPU.

    ddplaunch --devices 0,cpu,cpu examples/cpu_feeds_gpu.py      # with no GPU, add --device cpu

In a heterogeneous Slurm job whose first component has the GPU, it needs no flag.
"""

import torch

import ddplaunch

LINES = ["workers tokenise", "on the CPU", "and no two lines", "have one length", "at all"]

ctx = ddplaunch.init()
workers = ctx.world_size - 1

if ctx.is_main:
    model = torch.nn.EmbeddingBag(256, 8).to(ctx.device)
    while workers:
        batch, sender = ddplaunch.recv()
        if batch is None:
            workers -= 1
            continue
        ids = batch["input_ids"]
        features = model(ids.to(ctx.device))
        print(f"{batch['text']!r} from rank {sender}: {list(ids.shape)} -> {list(features.shape)}")
else:
    for line in LINES[ctx.rank - 1 :: workers]:
        ddplaunch.send({"text": line, "input_ids": torch.tensor([list(line.encode())])}, dst=0)
    ddplaunch.send(None, dst=0)  # nothing more from this worker
