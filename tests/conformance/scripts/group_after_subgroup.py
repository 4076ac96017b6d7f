"""Collectives work after a subgroup is made, with init_process_group imported by name."""

import torch
from torch.distributed import (
    all_reduce,
    barrier,
    destroy_process_group,
    get_rank,
    init_process_group,
    new_group,
)

init_process_group(backend="gloo")
first = new_group([0])
total = torch.ones(1)
all_reduce(total)
print(f"rank {get_rank()} is {get_rank(first)} in the subgroup and has {total}\n", end="")
barrier()
destroy_process_group()
