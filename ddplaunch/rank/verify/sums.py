"""Reduce tensors to a few numbers by which ranks, or steps, can be compared."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

_HEAD = 4096  # elements, whose order counts too


def local(tensor: Any) -> torch.Tensor:
    """Return this rank's part of a tensor, as plain real numbers."""
    tensor = tensor.detach()
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    tensor = tensor.coalesce().values() if tensor.is_sparse else tensor
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def total(tensor: Any) -> torch.Tensor:
    """Return a sum, which a NaN or an infinity spoils. Nothing waits for a GPU until it is read."""
    return local(tensor).sum(dtype=torch.float32)


def measure(tensors: Iterable[Any]) -> list[list[float]]:
    """Return each tensor's sum and length."""
    pairs = [
        (part.sum(dtype=torch.float64), torch.linalg.vector_norm(part, dtype=torch.float64))
        for part in map(local, tensors)
    ]
    return [[float(each) for each in pair] for pair in pairs]


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    elif isinstance(value, torch.Tensor | str | int | float):
        yield value


def digest(value: Any) -> int:
    """Return a number that is the same for equal batches."""
    figures: list[object] = []
    for leaf in leaves(value):
        if isinstance(leaf, torch.Tensor):
            part = local(leaf)
            head = part.flatten()[:_HEAD].double()
            weighted = head @ torch.arange(1, len(head) + 1, dtype=head.dtype, device=head.device)
            leaf = tuple(part.shape), float(part.sum(dtype=torch.float64)), float(weighted)
        figures.append(leaf)
    return zlib.crc32(ascii(figures).encode())
