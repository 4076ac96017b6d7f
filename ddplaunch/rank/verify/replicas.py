"""Observe the weights and the data of what may be replicas of one model on several ranks."""

import sys
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ddplaunch.rank.hooks import torch_private
from ddplaunch.rank.verify import sums

Facts = dict[str, Any]
_COUNTED_PASSES = 8
_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "quantization_hooks")


def _calls() -> int:
    return sum(torch_private.calls_issued().values())


class _Wrapped:
    """One DistributedDataParallel."""

    def __init__(self, ddp: Any) -> None:
        self.ddp, self.name = weakref.ref(ddp), ""
        self.passes = 0
        self.is_synced, self.awaits_backward, self.had_backward = True, False, False
        self.has_gone_local = False


class Replicas:
    def __init__(self, size: int, tell: Callable[[str, Facts], None]) -> None:
        self._size, self._tell = size, tell
        self._wrapped: list[_Wrapped] = []
        self._counts: Counter[str] = Counter()
        self._data: list[int] = []  # of this step's first inputs
        self._calls_at_forward: int | None = None
        self._has_talked = False  # within a forward and backward pass, as parts of one model do
        self._has_fsdp = False
        self._names: Mapping[int, str] = {}
        self._probes: dict[int, torch.Tensor] = {}  # by optimizer's number
        self._was_overwritten: Any = False  # between steps, as by averaging now and then
        self._before: list[tuple[_Wrapped | None, Facts]] = []

    def note_wrapper(self, ddp: Any) -> None:
        self._wrapped = [each for each in self._wrapped if each.ddp()]
        if all(each.ddp() is not ddp for each in self._wrapped):
            self._wrapped.append(_Wrapped(ddp))

    def forward(self, module: Any, inputs: Any, is_early: bool) -> None:
        """Take a call of a module that is training."""
        if self._calls_at_forward is None:
            self._calls_at_forward = _calls()
        self._has_fsdp |= type(module).__name__.startswith("FSDP")
        wrapped = next((each for each in self._wrapped if each.ddp() is module), None)
        tensors = [] if self._data[1:] else [t for t in sums.leaves(inputs) if torch.is_tensor(t)]
        # The first module's inputs, and the first inner one's, which a model may have sliced.
        if tensors and (not self._data or next(module.children(), None) is None):
            self._has_talked |= not self._data and any(t.requires_grad for t in tensors)
            if not (self._data and any(t.requires_grad for t in tensors)):
                self._data.append(sums.digest(tensors))
            self._data += [0] if next(module.children(), None) is None else []
        if wrapped:
            self._forward_of(wrapped, module, is_early)

    def _forward_of(self, wrapped: _Wrapped, ddp: Any, is_early: bool) -> None:
        # Ranks make equally many backward passes, even if only some of them step.
        if wrapped.awaits_backward and wrapped.had_backward and is_early:
            wrapped.passes += 1
            if wrapped.passes <= _COUNTED_PASSES and (facts := self._of_wrapped(wrapped)):
                self._tell("weights", facts | {"clock": "pass", "step": wrapped.passes})
        wrapped.is_synced = wrapped.awaits_backward = ddp.require_backward_grad_sync
        wrapped.had_backward = False

    def backward(self) -> None:
        if self._calls_at_forward is not None and not self._wrapped:
            self._has_talked |= _calls() != self._calls_at_forward
        for each in self._wrapped:
            each.had_backward = True

    def _of_wrapped(self, wrapped: _Wrapped) -> Facts | None:
        ddp: Any = wrapped.ddp()
        hooks = [hook.__module__ for hook, _ in getattr(ddp, "_comm_hooks", ())]
        has_joined = getattr(getattr(ddp, "_join_config", None), "enable", False)
        if (
            wrapped.has_gone_local
            or has_joined
            or not all(h.endswith(_AVERAGING_HOOKS) for h in hooks)
        ):
            return None
        group = dist.get_process_group_ranks(ddp.process_group)
        if not wrapped.name:
            self._counts[
                kind := f"{type(ddp.module).__name__} {zlib.crc32(str(group).encode())}"
            ] += 1
            wrapped.name = f"{kind} {self._counts[kind]}"
        named = [
            (name, each)
            for name, each in ddp.module.named_parameters()
            if name not in ddp.parameters_to_ignore and each.requires_grad and _is_plain(each)
        ]
        return {"unit": wrapped.name, "group": group, "how": "ddp", **_weights(named)}

    def before_step(
        self,
        number: int,
        held: Sequence[Any],
        names: Callable[[], Mapping[int, str]],
        is_due: bool,
    ) -> None:
        """Weights are taken before a step, as ranks may share out its results only afterwards."""
        self._before, self._wrapped = [], [each for each in self._wrapped if each.ddp()]
        if self._size == 1 or not held:
            return
        if not self._wrapped and (probe := self._probes.get(number)) is not None:
            self._was_overwritten = self._was_overwritten | (probe != _probe(held)).any()
        if not is_due:
            return
        ids = set(map(id, held))
        for each in self._wrapped:
            ddp: Any = each.ddp()
            if (
                ddp
                and not ids.isdisjoint(map(id, ddp.module.parameters()))
                and (facts := self._of_wrapped(each))
            ):
                self._before.append((each, facts))
        if not self._wrapped:
            self._names = names()
            self._before.append((None, self.of_unwrapped(held, self._names)))

    def of_unwrapped(self, held: Sequence[Any], names: Mapping[int, str]) -> Facts:
        facts: Facts = {"unit": "", "group": list(range(self._size)), "names": [], "sums": []}
        meshes = {getattr(each, "device_mesh", None) for each in held}
        if all(map(_is_plain, held)):
            named = [(names.get(id(each), f"of shape {list(each.shape)}"), each) for each in held]
            return facts | {"how": "plain", **_weights(named)}
        if self._has_fsdp and len(meshes) == 1 and (mesh := meshes.pop()) and mesh.ndim == 1:
            return facts | {
                "how": "fsdp",
                "group": (group := mesh.mesh.tolist()),
                "unit": str(group),
            }
        return facts | {"how": "sharded"}

    def after_step(self, number: int, held: Sequence[Any], step: int, line: str) -> None:
        """`number` tells this rank's optimizers apart, and `step` counts this one's steps."""
        for wrapped, facts in self._before:
            if wrapped and not wrapped.is_synced:
                wrapped.has_gone_local = True  # It steps inside no_sync().
                continue
            facts |= {"clock": f"optimizer {number if not wrapped else len(held)}", "step": step}
            if facts["how"] == "plain":
                gradients = sums.measure(each.grad for each in held if each.grad is not None)
                facts |= {"gradients": gradients, "is_apart": self.is_apart}
            self._tell("weights", facts | {"data": self._data, "line": line})
        self._before, self._data, self._calls_at_forward = [], [], None
        if self._size > 1 and held and not self._wrapped:
            self._probes[number] = _probe(held).clone()

    @property
    def is_apart(self) -> bool:
        """Tell whether nothing that we have seen ties this rank's model to the others'."""
        is_piped = "torch.distributed.pipelining" in sys.modules
        return not (self._has_talked or is_piped or bool(self._was_overwritten))

    def last_look(self, number: int, held: Sequence[Any]) -> Facts | None:
        """Describe an optimizer's weights when it, or the script, has come to its end."""
        if (probe := self._probes.pop(number, None)) is None or self._wrapped:
            return None
        is_apart = self.is_apart and torch.equal(probe, _probe(held))
        facts = {"clock": f"optimizer {number}", "step": 0, "is_apart": is_apart}
        return self.of_unwrapped(held, self._names) | facts


def _is_plain(parameter: Any) -> bool:
    return type(parameter) in (torch.nn.Parameter, torch.Tensor) and parameter.is_floating_point()


def _probe(held: Sequence[Any]) -> torch.Tensor:
    return sums.local(held[-1]).flatten()[:16]


def _weights(named: Sequence[tuple[str, Any]]) -> Facts:
    return {
        "names": [name for name, _ in named],
        "shapes": zlib.crc32(str([each.shape for _, each in named]).encode()),
        "sums": sums.measure(each for _, each in named),
    }
