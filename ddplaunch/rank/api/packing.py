"""Split a value into an outline in JSON and the tensors in it, and put it together again."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ddplaunch.base.errors import LaunchError

_PLAIN = (type(None), bool, int, float, str)


def outline(value: object, tensors: list[torch.Tensor]) -> Any:
    """Return `value` as JSON data. Append its tensors to `tensors`, and give their positions."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, list):
        return [outline(item, tensors) for item in value]
    if isinstance(value, tuple):
        return {"tuple": outline(list(value), tensors)}
    if isinstance(value, Mapping):
        return {"dict": [outline(list(pair), tensors) for pair in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if not isinstance(value, torch.Tensor):
        raise LaunchError(
            f"send cannot carry a {type(value).__module__}.{type(value).__qualname__}. Convert it "
            "to a tensor, number, string, bytes or None, or to a list, tuple or dict of those."
        )
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or not _is_dense(value):
        raise LaunchError(
            "send cannot carry a sparse, quantized, nested or meta tensor, or one of a subclass. "
            "Send a plain one, as from to_dense(), dequantize() or full_tensor()."
        )
    tensors.append(value)
    return {"tensor": len(tensors) - 1}


def rebuild(part: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if isinstance(part, list):
        return [rebuild(item, tensors) for item in part]
    if not isinstance(part, dict):
        return part
    ((kind, content),) = part.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "bytes":
        return base64.b64decode(content)
    return {"tuple": tuple, "dict": dict}[kind](rebuild(content, tensors))


def _is_dense(tensor: torch.Tensor) -> bool:
    special = tensor.is_quantized or tensor.is_nested or tensor.is_meta
    return tensor.layout == torch.strided and not special
