"""Follow a rank's training from step to step, and tell the lead what its checks need."""

import gc
import os
import traceback
import weakref
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ddplaunch.comms import protocol
from ddplaunch.comms.stacks import is_in_standard_library, is_ours
from ddplaunch.rank import agent_pipe
from ddplaunch.rank.hooks.verify_hooks import Hooks
from ddplaunch.rank.verify import sums
from ddplaunch.rank.verify.gradients import Finiteness, Use, probes_of
from ddplaunch.rank.verify.order import Orders
from ddplaunch.rank.verify.replicas import Replicas

_DENSE_STEPS, _SPARSEST, _READ_EVERY = 16, 256, 32
_MOST_NAMED = 8


def is_due(step: int) -> bool:
    """Check each early step, then four in every doubling, and at last every 256th."""
    return step <= _DENSE_STEPS or step % min(1 << step.bit_length() - 3, _SPARSEST) == 0


def _tell(kind: str, facts: dict[str, Any]) -> None:
    agent_pipe.tell(protocol.Observation(kind, facts))


def _held(optimizer: Any) -> list[Any]:
    return [each for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]


def _scripts_line() -> str:
    for frame, line in traceback.walk_stack(None):
        file = frame.f_code.co_filename
        if not ("-packages/" in file or is_ours(file) or is_in_standard_library(file)):
            return f"{os.path.basename(file)}:{line}"
    return ""


class _Optimizer:
    def __init__(self, number: int, held: Sequence[Any]) -> None:
        self.number, self.steps, self.probes = number, 0, probes_of(held)
        self.use = Use(self.probes[-1]) if self.probes else None


class Observer:
    def __init__(self, size: int, skipped: Collection[str]) -> None:
        self._skipped = skipped
        self._step = 0  # of all optimizers together
        self._optimizers: weakref.WeakKeyDictionary[Any, _Optimizer] = weakref.WeakKeyDictionary()
        self._optimizer_count = self._most_steps = 0
        self._watchers: dict[int, object] = {}  # for the end of each optimizer
        self._last_looks: deque[dict[str, Any]] = deque(maxlen=_MOST_NAMED)
        self._idle_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()  # have yet to step
        self._stepping: Any = None  # the outermost, since one may wrap another
        self._modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._searched_for: set[int] = set()
        self._probes: dict[int, Use | None] = {}  # by id of the parameter
        self._is_looking, self._line = True, ""
        needs_peers = not {"replicas", "same-data"}.issubset(skipped)
        self._replicas = Replicas(size if needs_peers else 1, _tell)
        self._finiteness, self._orders = Finiteness(_tell), Orders(_tell)
        self._hooks = Hooks(
            on_wrapper=self._replicas.note_wrapper,
            on_forward=self._forward,
            on_gradient=self._gradient,
            before_step=self._before_step,
            after_step=self._after_step,
            on_batch=self._batch,
            on_error=lambda error: _tell("error", {"text": repr(error)[:200]}),
        )

    def finish(self) -> None:
        self._hooks.safely(self._finish)
        self._hooks.end()

    def _finish(self) -> None:
        self._finiteness.read(protocol.PAST_LAST_STEP, self._names, self._line)
        for optimizer, state in list(self._optimizers.items()):
            self._retire(state, optimizer.param_groups)
        for facts in self._last_looks:
            _tell("weights", facts)
        _tell("end", {"steps": self._most_steps})

    def _retire(self, state: _Optimizer, groups: Sequence[Any]) -> None:
        """This may run within a garbage collection, so what it sees is told later."""
        self._watchers.pop(state.number, None)
        held = [each for group in groups for each in group["params"]]
        self._last_looks.extend(filter(None, [self._replicas.last_look(state.number, held)]))

    def _parameters(self) -> dict[int, tuple[str, Any]]:
        found, covered = dict[int, tuple[str, Any]](), set[int]()
        for module in list(self._modules.values()):  # An outer one is called before its parts.
            if id(module) not in covered:
                covered.update(map(id, module.modules()))
                for name, each in module.named_parameters():
                    found.setdefault(id(each), (name.removeprefix("module."), each))
        return found

    def _names(self) -> Mapping[int, str]:
        return {key: name for key, (name, _) in self._parameters().items()}

    def _forward(self, module: Any, inputs: Any) -> None:
        if not torch.is_grad_enabled():
            return
        if id(module) not in self._modules:
            self._modules[id(module)] = module
            self._hooks.watch_gradients(module.parameters())
        if module.training:
            self._replicas.forward(module, inputs, is_early=self._step < _DENSE_STEPS)

    def _gradient(self, key: int, gradient: Any) -> None:
        if self._is_looking:
            self._replicas.backward()
        if self._is_looking or key in self._probes:
            self._finiteness.gradient(self._step + 1, gradient)
        if use := self._probes.get(key):
            use.gradient(gradient)

    def _batch(self, iterator: Any, batch: Any) -> None:
        if "same-order" not in self._skipped:
            self._orders.fetched(iterator, batch, self._step, self._optimizer_count)

    def _before_step(self, optimizer: Any, has_closure: bool) -> None:
        if self._stepping is not None and self._stepping is not optimizer:
            return
        self._stepping, held = optimizer, _held(optimizer)
        if not (state := self._optimizers.get(optimizer)):
            self._optimizer_count += 1
            state = self._optimizers[optimizer] = _Optimizer(self._optimizer_count, held)
            self._probes |= {id(each): None for each in state.probes}
            self._probes |= {id(state.probes[-1]): state.use} if state.probes else {}
            self._hooks.watch_gradients(state.probes)
            self._finiteness.begin(held)
            ending = self._retire, state, optimizer.param_groups
            self._watchers[state.number] = weakref.ref(
                optimizer, lambda _: self._hooks.safely(*ending)
            )
        if state.use:
            state.use.before_step(held, has_closure)
        self._replicas.before_step(
            state.number, held, self._names, is_due(state.steps + 1) and self._is_looking
        )

    def _after_step(self, optimizer: Any) -> None:
        if optimizer is not self._stepping:
            return
        self._stepping, state, held = None, self._optimizers[optimizer], _held(optimizer)
        self._step, state.steps = self._step + 1, state.steps + 1
        was_due, self._most_steps = is_due(state.steps), max(self._most_steps, state.steps)
        self._line = _scripts_line() if was_due else self._line
        self._replicas.after_step(state.number, held, state.steps, self._line)
        self._finiteness.weights(self._step, held if was_due else state.probes)
        if was_due or self._step % _READ_EVERY == 0:
            self._finiteness.read(self._step, self._names, self._line)
        if state.use:
            facts = {"optimizer": state.number, "step": state.steps, "line": self._line}
            _tell("use", facts | state.use.after_step())
            if state.steps >= _DENSE_STEPS:
                state.use = self._probes[id(state.probes[-1])] = None
        if was_due and "untrained" not in self._skipped:
            self._tell_unheld(state.steps)
        self._is_looking = any(is_due(each.steps + 1) for each in self._recent(state))
        self._hooks.watch_forward(self._is_looking)

    def _recent(self, last: _Optimizer) -> list[_Optimizer]:
        """Leave out optimizers that have fallen far behind, which may never step again."""
        return [each for each in self._optimizers.values() if 4 * each.steps >= last.steps]

    def _tell_unheld(self, step: int) -> None:
        parameters = self._parameters()

        def unheld() -> dict[int, Any] | None:
            held = {
                id(p): p for one in (*self._optimizers, *self._idle_optimizers) for p in _held(one)
            }
            if any(key not in parameters and each.grad is not None for key, each in held.items()):
                return None  # An optimizer may be training copies of them.
            return {k: p for k, p in parameters.items() if k not in held and p[1].grad is not None}

        if (found := unheld()) and not found.keys() <= self._searched_for:
            self._searched_for |= found.keys()
            everything = gc.get_objects()
            kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, Optimizer)}
            self._idle_optimizers.update(each for each in everything if type(each) in kinds)
            found = unheld()
        if found is not None and parameters:
            named = [(name, each) for name, each in found.values() if sums.local(each.grad).any()]
            figures = {name: sums.measure([each])[0] for name, each in named[:_MOST_NAMED]}
            _tell(
                "unheld", {"step": step, "sums": figures, "count": len(named), "line": self._line}
            )
