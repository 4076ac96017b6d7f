"""Threads, atexit handlers and weakref finalisers end in Python's order, with the group alive."""

import atexit
import os
import threading
import weakref

import torch
import torch.distributed as dist

path = f"order-{os.environ['RANK']}.txt"


def note(text):
    with open(path, "a") as file:
        print(text, dist.is_initialized(), file=file)


def upload():
    threading.main_thread().join()
    note("thread")


def leave():
    dist.barrier()
    dist.destroy_process_group()


atexit.register(note, "registered first")
dist.init_process_group("gloo")
atexit.register(leave)
atexit.register(note, "registered last")
model = torch.nn.Linear(1, 1)
weakref.finalize(model, note, "weakref")
threading.Thread(target=upload).start()
