"""The tests' one fake: torch's CUDA device calls, and NCCL. Gloo does NCCL's work on CPU tensors.

Each call is appended to cuda-RANK.log. With FAKE_CUDA_RUINED set, a forked child cannot start it.
FAKE_CUDA_GPUS is how many the machine has, however many are listed as visible.
With FAKE_CUDA_STARTS_ON_IMPORT set, importing torch starts it, as a plug-in may.
With FAKE_NCCL_END_WAITS set, a group's end waits for every rank, as NCCL's may.
"""

import glob
import os
import sys
import time
from importlib.machinery import PathFinder

LOADED_BY = os.getpid()


def note(call):
    with open(f"cuda-{os.environ.get('RANK')}.log", "a") as log:
        print(call, file=log)


def fake(torch):
    current = [0] if os.environ.get("FAKE_CUDA_STARTS_ON_IMPORT") else []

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
    torch.cuda.current_device = lambda: current[-1]

    c10d = torch.distributed.distributed_c10d
    new_group = c10d._new_process_group_helper

    def new_group_on_gloo(size, rank, members, backend, *args, **kwargs):
        if rank is not None:
            note(f"group {backend} {members or 'world'}")
        stand_in = c10d.Backend("gloo") if "nccl" in backend else backend
        group, store = new_group(size, rank, members, stand_in, *args, **kwargs)
        on_nccl.extend([group] * ("nccl" in backend))
        return group, store

    def is_on_nccl(group):
        return any(each is (group or c10d.GroupMember.WORLD) for each in on_nccl)

    def barrier(group=None, async_op=False, device_ids=None):
        if is_on_nccl(group):
            note(f"barrier on {device_ids}")
        return gloo_barrier(group, async_op)

    def destroy_process_group(group=None):
        if os.environ.get("FAKE_NCCL_END_WAITS"):
            open(f"ending-{os.environ['RANK']}", "w").close()
            while len(glob.glob("ending-*")) < int(os.environ["WORLD_SIZE"]):
                time.sleep(0.05)
        gloo_destroy(group)

    dist, on_nccl = torch.distributed, []
    gloo_barrier, gloo_destroy = dist.barrier, dist.destroy_process_group
    dist.barrier, dist.destroy_process_group = barrier, destroy_process_group
    dist.get_backend = lambda group=None: "nccl" if is_on_nccl(group) else c10d.get_backend(group)

    c10d._new_process_group_helper = new_group_on_gloo


def give_up_on_unique_id():
    """As ProcessGroupNCCL does when rank 0 has not reached the first collective in time."""
    raise sys.modules["torch"].distributed.DistBackendError(
        "[1] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d "
        "key-value store by key '0', but store->get('0') got error: wait timeout after 600000ms"
    )


def watchdog_notices(rank):
    """What the watchdog logs on each waiting rank, some time before it aborts that rank."""
    work = "WorkNCCL(SeqNum=9, OpType=ALLREDUCE) ran for 600021 milliseconds before timing out."
    print(f"[Rank {rank}] Watchdog caught collective operation timeout: {work}", file=sys.stderr)


class Finder:
    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), fake(module))
        return spec


sys.meta_path.insert(0, Finder())
