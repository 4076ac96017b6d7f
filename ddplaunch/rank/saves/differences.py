"""Find where one rank's state differs from rank 0's, and put those entries back."""

import ctypes
import pickle
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ddplaunch.base.debug import ignoring

Keys = tuple[Any, ...]
Part = list[tuple[Keys, Any]]


class _Checksum:
    """A file that keeps only the checksum of what is written to it."""

    value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data, self.value)


class _ByValue(pickle.Pickler):
    """Pickles a tensor as its checksum, since torch's own pickle of it holds an address."""

    def persistent_id(self, value: Any) -> object:
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
        if not is_plain or value.layout != torch.strided or value.is_quantized or value.is_meta:
            return None
        tensor = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
        size = tensor.numel() * tensor.element_size()
        data = (ctypes.c_char * size).from_address(tensor.data_ptr()) if size else b""
        return f"{tensor.dtype} {tensor.shape} {zlib.crc32(data)}"


def digest(value: object) -> int | None:
    """Return a number that is equal for equal values, or None for one that cannot be pickled."""
    with ignoring(Exception):
        _ByValue(checksum := _Checksum()).dump(value)
        return checksum.value
    return None


def _items(value: object) -> Mapping[Any, Any] | None:
    """Return the entries of a container that is compared entry by entry."""
    if isinstance(value, dict):
        return value
    holds_state = isinstance(value, list) and any(isinstance(v, dict | torch.Tensor) for v in value)
    return dict(enumerate(value)) if isinstance(value, list) and holds_state else None


def _shape(value: object) -> str:
    return f"list of {len(value)}" if isinstance(value, list) else "dict"


def digests(state: object, keys: Keys = ()) -> dict[str, object]:
    """Describe each entry of `state`, by the text of the keys that lead to it."""
    if (items := _items(state)) is None:
        return {repr(keys): digest(state)}
    found: dict[str, object] = {repr(keys): _shape(state)}
    for key, item in items.items():
        found |= digests(item, (*keys, key))
    return found


def beyond(state: object, theirs: Mapping[str, object]) -> Part:
    """Return the entries of `state` that differ from those which `theirs` describes."""
    # A script may build its state on rank 0 alone, and give the other ranks None.
    return [] if state is None else list(_differing(state, theirs, ()))


def _differing(
    value: object, theirs: Mapping[str, object], keys: Keys
) -> Iterator[tuple[Keys, Any]]:
    described, items = theirs.get(repr(keys)), _items(value)
    if items is not None and described == _shape(value):
        for key, item in items.items():
            yield from _differing(item, theirs, (*keys, key))
    elif value is None and described == "dict":
        pass  # Only rank 0 has gathered this entry, as from a ZeRO optimizer.
    elif described is None or described != digest(value):
        yield keys, value


def applied(state: Any, part: Part) -> Any:
    """Return rank 0's `state` with another rank's entries in it."""
    for keys, value in part:
        if not keys:
            return value
        container = state
        for key in keys[:-1]:
            container = container[key]
        container[keys[-1]] = value
    return state
