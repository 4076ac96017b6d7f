"""Record where this rank is, what it was told, and a real sum over all ranks."""

import json
import os
import socket

import torch
import torch.distributed as dist

import ddplaunch

ctx = ddplaunch.init()
total = torch.tensor([ctx.rank + 1.0], device=ctx.device)
dist.all_reduce(total)
names = "rank world_size local_rank local_world_size node_rank num_nodes backend interface"
facts = {name: getattr(ctx, name) for name in [*names.split(), "master_addr", "master_port"]}
prefixes = ("SLURM_", "TORCHELASTIC_", "GLOO_", "NCCL_", "CUDA_", "OMP_", "PMI", "DDPLAUNCH_S")
env = {
    k: v for k, v in os.environ.items() if k.startswith(prefixes) or k.endswith(("RANK", "SIZE"))
}
facts |= {"host": socket.gethostname(), "device": str(ctx.device), "sum": total.item(), "env": env}
# A file, since a bare srun tears long lines.
with open(f"where-{os.environ.get('WHERE_NAME', '')}-{ctx.rank}.json", "w") as file:
    json.dump(facts, file)
