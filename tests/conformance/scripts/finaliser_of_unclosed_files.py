"""Compressed, buffered and C library files that nobody closes are complete after the run."""

import ctypes
import gzip
import os

import torch

rank = os.environ["RANK"]
packed = gzip.GzipFile(f"log-{rank}.gz", "wb", mtime=0)
packed.write(str(torch.arange(100)).encode())
plain = open(f"log-{rank}.txt", "w")
plain.write("epoch 1\n")

libc = ctypes.CDLL(None)
libc.fopen.restype = ctypes.c_void_p
native = ctypes.c_void_p(libc.fopen(f"native-{rank}.txt".encode(), b"w"))
libc.fputs(b"written by an extension\n", native)
