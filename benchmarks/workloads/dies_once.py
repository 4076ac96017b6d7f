"""One all-reduce, after which the first attempt fails."""

import torch
import torch.distributed as dist
from measuring import die_once

dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
die_once()
