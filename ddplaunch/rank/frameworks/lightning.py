"""Have each `fit()` of Lightning save for a restart or a requeue, and go on from that save.

Lightning loads these factories, which pyproject.toml names, wherever ddplaunch is installed.
"""

import functools
from importlib import import_module
from typing import Any

from ddplaunch.rank import agent_pipe
from ddplaunch.rank.hooks import framework_calls


def for_lightning() -> list[Any]:
    return _install("lightning.pytorch")


def for_pytorch_lightning() -> list[Any]:
    return _install("pytorch_lightning")


def _install(package: str) -> list[Any]:
    """Wrap `fit`. Its callback is added only for the length of a call."""
    if agent_pipe.is_connected():
        # Lightning loads this file in every process, so the rest waits until there is an agent.
        from ddplaunch.rank.api import world
        from ddplaunch.rank.frameworks import lightning_fit

        if world.entered and world.entered.config.recovery.resume:
            around = functools.partial(lightning_fit.fit, package)
            framework_calls.wrap_method(import_module(package).Trainer, "fit", around)
    return []
