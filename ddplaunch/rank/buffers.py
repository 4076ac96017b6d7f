"""Memory for arriving tensors. Faulting in fresh pages takes as long as the transfer itself."""

import collections
import contextlib
import math
import mmap
import weakref
from collections.abc import Sequence

import torch

_REUSED_BYTES = range(1 << 20, 128 << 20)
_spare: collections.deque[mmap.mmap] = collections.deque(maxlen=4)


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """As torch.empty, but a large tensor takes over the memory of one that has been freed."""
    size = math.prod(shape) * dtype.itemsize
    if size not in _REUSED_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = _take(1 << (size - 1).bit_length())  # pages that are never touched cost nothing
    loan = memoryview(memory)[:size]  # the storage holds this for as long as it lives
    weakref.finalize(loan, _spare.append, memory)
    return torch.frombuffer(loan, dtype=dtype).view(shape)


def _take(size: int) -> mmap.mmap:
    for memory in reversed(_spare.copy()):
        if len(memory) == size:
            with contextlib.suppress(ValueError):  # another thread was quicker
                _spare.remove(memory)
                return memory
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
