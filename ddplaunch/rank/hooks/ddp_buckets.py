"""Give a resumed DistributedDataParallel the buckets that it had, through its private names.

DDP sums gradients in buckets, which it rebuilds after its first step in the order in which the
gradients came. With over two ranks, a bucket's layout decides how its sums are rounded.
"""

import re
import weakref
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddplaunch.base.debug import ignoring

_orders: "weakref.WeakKeyDictionary[Any, list[int]]" = weakref.WeakKeyDictionary()


def _ddp(model: Any) -> Any:
    model = getattr(model, "_orig_mod", model)  # torch.compile wraps it.
    is_rounded = isinstance(model, DistributedDataParallel) and model.process_group.size() > 2
    return model if is_rounded and not model.static_graph else None


def order(model: Any) -> list[int]:
    """Return the parameters' numbers, bucket by bucket. Every rank must call this."""
    with ignoring(AttributeError):
        if (ddp := _ddp(model)) and not _orders.get(ddp):
            ddp._has_rebuilt_buckets |= ddp.reducer._rebuild_buckets()  # as its next forward would
            # Only its log tells the order, and that is brought up to date every hundredth step.
            ddp._set_ddp_runtime_logging_sample_rate(1)
            ddp.logger.set_runtime_stats_and_log()
            ddp._set_ddp_runtime_logging_sample_rate(100)
            listed = ddp._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices", "")
            _orders[ddp] = [int(number) for number in re.findall(r"\d+", listed)]
        return _orders[ddp] if ddp else []
    return []


def restore(model: Any, numbers: list[int]) -> bool:
    """Run a backward pass in which gradients come in this order, and tell whether that worked.

    Every rank must call this.
    """
    if not numbers or not (ddp := _ddp(model)):
        return True
    with ignoring(AttributeError):
        named = ddp.module.named_parameters()
        parameters = [p for n, p in named if p.requires_grad and n not in ddp.parameters_to_ignore]
        if len(parameters) == len(numbers) and not ddp._has_rebuilt_buckets:
            with torch.enable_grad():
                ddp.reducer.prepare_for_backward([])
                # Autograd takes the nodes that were made last first.
                torch.autograd.backward([parameters[n].sum() for n in reversed(numbers)])
            ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
            ddp.zero_grad()
            _orders[ddp] = numbers
        return bool(ddp._has_rebuilt_buckets)
    return False
