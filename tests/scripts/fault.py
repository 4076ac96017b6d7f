"""`fault.py NAME RANK`: after one good step, that rank commits the named fault."""

import ctypes
import os
import signal
import sys
import time

import torch
import torch.distributed as dist


def exception():
    raise ValueError("bad batch")


def exit_3():
    sys.exit(3)


def hard_exit():
    print("about to go", file=sys.stderr)
    os._exit(7)


def segfault():
    ctypes.string_at(0)


def abort():
    os.abort()


def sigkill():
    os.kill(os.getpid(), signal.SIGKILL)


def out_of_memory():
    with open(os.environ["SMALL_CGROUP"], "w") as members:
        members.write(str(os.getpid()))
    return b"x" * 2**30


def early_return():
    sys.exit(0)


def stuck_in_c():
    ctypes.PyDLL(None).system(b"sleep 600")  # holds the interpreter lock


def wrong_size():
    dist.all_reduce(torch.ones(1000))


def cuda_memory():
    raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def full_shm():
    raise RuntimeError("unable to write to file </torch_1_2_0>: No space left on device (28)")


def deep(levels=60):
    exec(f"deep({levels - 1})") if levels else exception()


def idle():
    print("idle")
    time.sleep(600)


def step():
    dist.all_reduce(torch.ones(1))


step()
print(f"rank {dist.get_rank()} has pid {os.getpid()} on {os.uname().nodename}")
if str(dist.get_rank()) in sys.argv[2].split(","):
    globals()[sys.argv[1]]()
step()
