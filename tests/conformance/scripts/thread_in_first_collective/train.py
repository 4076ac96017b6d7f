"""A rank lives when any of its threads is held up inside a group's first collective."""

import ctypes
import threading
import time

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

slow_thread = ctypes.c_int.in_dll(ctypes.CDLL(None), "slow_thread")
pauses = ctypes.c_int.in_dll(ctypes.CDLL(None), "pauses")
held_up = []


def plain(group):
    dist.all_reduce(torch.ones(1), group=group)


def wrap_model(group):
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)


def traceable(group):
    functional.all_reduce(torch.ones(1), "sum", group).tolist()


def slowly(collective, group):
    slow_thread.value, pauses.value = threading.get_native_id(), 0
    collective(group)
    slow_thread.value = 0
    held_up.append(pauses.value > 0)


def forward():
    time.sleep(0.15)


def backward():
    time.sleep(0.15)


dist.init_process_group("gloo")
for collective, sends in [(plain, 0), (wrap_model, 0), (traceable, 0), (plain, 2), (wrap_model, 2)]:
    group = dist.new_group()
    for _ in range(sends):
        if dist.get_rank() == 0:
            dist.send(torch.ones(1), 1, group)
        else:
            dist.recv(torch.ones(1), 0, group)
    slowly(collective, group)

saver = threading.Thread(target=slowly, args=[plain, dist.new_group()])
saver.start()
while saver.is_alive():
    forward()
    backward()
assert held_up == [True] * 6, held_up
print(f"rank {dist.get_rank()} is done\n", end="")
dist.barrier()
dist.destroy_process_group()
