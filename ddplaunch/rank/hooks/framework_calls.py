"""Wrap Lightning's `fit` and the Trainer's `train`, and follow a training call while it lasts.

Neither framework has an extension point that chooses the checkpoint, or runs before a fetch.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

_wrapped: set[type] = set()


def wrap_method(kind: type, name: str, around: Callable[..., Any]) -> None:
    """Have a method call `around(original, arguments)`, with all its arguments by name."""
    if kind not in _wrapped:
        _wrapped.add(kind)
        original = getattr(kind, name)
        signature = inspect.signature(original)

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return around(original, signature.bind(*args, **kwargs))

        setattr(kind, name, method)


@contextlib.contextmanager
def after_steps(optimizers: dict[str, Any], note: Callable[[str], None]) -> Iterator[None]:
    """Call `note` with an optimizer's name after each of its steps, for the length of the block."""
    with contextlib.ExitStack() as stack:
        for name, optimizer in optimizers.items():
            stack.callback(optimizer.register_step_post_hook(lambda *_, n=name: note(n)).remove)
        yield


@contextlib.contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Give an object or a module these attributes for the length of the block."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            vars(owner).pop(name, None)
        vars(owner).update(before)
