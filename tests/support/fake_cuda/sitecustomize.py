"""The tests' one fake: torch's CUDA device calls, and NCCL. Gloo does NCCL's work on CPU tensors.

Each call is appended to cuda-RANK.log. With FAKE_CUDA_RUINED set, a forked child cannot start it.
FAKE_CUDA_GPUS is how many the machine has, however many are listed as visible.
"""

import os
import sys
from importlib.machinery import PathFinder

LOADED_BY = os.getpid()


def note(call):
    with open(f"cuda-{os.environ.get('RANK')}.log", "a") as log:
        print(call, file=log)


def fake(torch):
    current = []

    def device_count():
        listed = list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
        return min(len(listed), int(os.environ.get("FAKE_CUDA_GPUS", len(listed))))

    def set_device(device):
        index = getattr(device, "index", device)
        if os.environ.get("FAKE_CUDA_RUINED") and os.getpid() != LOADED_BY:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        if index >= device_count():
            raise RuntimeError("CUDA error: invalid device ordinal")
        if current[-1:] != [index]:
            note(f"set_device {index} of {os.environ['CUDA_VISIBLE_DEVICES']}")
        current.append(index)

    torch.backends.cuda.is_built = lambda: True
    torch.cuda.device_count, torch.cuda.set_device = device_count, set_device
    torch.cuda.is_initialized = lambda: bool(current)

    c10d = torch.distributed.distributed_c10d
    new_group = c10d._new_process_group_helper

    def new_group_on_gloo(size, rank, members, backend, *args, **kwargs):
        if rank is not None:
            note(f"group {backend} {members or 'world'}")
        backend = c10d.Backend("gloo") if "nccl" in backend else backend
        return new_group(size, rank, members, backend, *args, **kwargs)

    c10d._new_process_group_helper = new_group_on_gloo


class Finder:
    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), fake(module))
        return spec


sys.meta_path.insert(0, Finder())
