import torch
import torch.distributed as dist

dist.init_process_group("gloo", init_method="env://")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print(f"worker {dist.get_rank()} has {total.item()}\n", end="")
dist.barrier()
dist.destroy_process_group()
