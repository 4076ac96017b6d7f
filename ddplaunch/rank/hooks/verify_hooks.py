"""The hooks through which --verify sees the training. All but the loader's are torch's own."""

import functools
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import unserializable_hook

from ddplaunch.rank.hooks import torch_private


class Hooks:
    def __init__(
        self,
        on_wrapper: Callable[[Any], None],
        on_forward: Callable[[Any, Any], None],
        on_gradient: Callable[[int, Any], None],
        before_step: Callable[[Any, bool], None],
        after_step: Callable[[Any], None],
        on_batch: Callable[[Any, Any], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._on_forward, self._on_gradient, self._on_error = on_forward, on_gradient, on_error
        self._is_on = True
        self._forward_hook: Any = None
        self._watched: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

        def registered(module: Any, name: str, inner: Any) -> None:
            if isinstance(module, DistributedDataParallel):
                self.safely(on_wrapper, module)

        def stepping(optimizer: Any, given: Any, named: Any) -> None:
            self.safely(before_step, optimizer, any(map(callable, (*given[1:], *named.values()))))

        def fetching(fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
            @functools.wraps(fetch)
            def __next__(iterator: Any) -> Any:
                try:
                    batch = fetch(iterator)
                except StopIteration:
                    self.safely(on_batch, iterator, None)
                    raise
                self.safely(on_batch, iterator, batch)
                return batch

            return __next__

        modules.register_module_module_registration_hook(registered)
        register_optimizer_step_pre_hook(stepping)
        register_optimizer_step_post_hook(lambda optimizer, *_: self.safely(after_step, optimizer))
        torch_private.wrap_loader_next(fetching)
        os.register_at_fork(after_in_child=self.end)
        self.watch_forward(True)

    def safely(self, call: Callable[..., None], *given: Any) -> None:
        """Call a check. An error in one ends all checking, and never the training."""
        if not torch.compiler.is_compiling() and self._is_on and not torch.jit.is_tracing():
            try:
                call(*given)
            except Exception as error:
                self.end()
                self._on_error(error)

    def end(self) -> None:
        self._is_on = False

    def watch_forward(self, is_wanted: bool) -> None:
        """A hook for all modules slows each call, so it is there only in steps that are checked."""
        if is_wanted and not self._forward_hook:
            self._forward_hook = modules.register_module_forward_pre_hook(self._forward)
        elif self._forward_hook and not is_wanted:
            self._forward_hook.remove()
            self._forward_hook = None

    def _forward(self, module: Any, inputs: Any) -> None:
        if not torch.compiler.is_compiling() and not torch_private.is_transformed(inputs):
            self.safely(self._on_forward, module, inputs)

    def watch_gradients(self, parameters: Iterable[Any]) -> None:
        for each in parameters:
            is_ready = each.requires_grad and each.is_leaf and not torch.nn.parameter.is_lazy(each)
            if is_ready and id(each) not in self._watched:
                self._watched[id(each)] = each
                each.register_hook(unserializable_hook(functools.partial(self._gradient, id(each))))

    def _gradient(self, key: int, gradient: Any) -> None:
        if gradient is not None and not torch_private.is_transformed([gradient]):
            self.safely(self._on_gradient, key, gradient)
