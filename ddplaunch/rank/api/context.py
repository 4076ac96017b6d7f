"""Provide init(), and the context that it returns."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ddplaunch.base import parsing
from ddplaunch.base.errors import LaunchError
from ddplaunch.plan.rank_config import CONFIG_VARIABLE
from ddplaunch.rank.api import stores, world
from ddplaunch.rank.hooks import agentless, excepthook, process_group, signal_handlers
from ddplaunch.rank.hooks.debug_checks import install_checks
from ddplaunch.rank.hooks.stop_request import Stopper

_context: "Context | None" = None


def init(
    backend: str | None = None,
    timeout: float | timedelta | None = None,
    device: str | None = None,
    *,
    defer_term: bool = False,
) -> "Context":
    """Join the job, whatever started this process, and return this rank's context.

    Sets the device and starts the process group, unless that has happened; later calls return
    the same context. `timeout` bounds a collective, in seconds. `device` is auto, cuda or cpu.
    With `defer_term`, TERM waits for `should_stop()` from now on, and not from its first call.
    """
    global _context
    excepthook.hide_our_tracebacks()
    if isinstance(timeout, int | float):
        timeout = timedelta(seconds=timeout)
    kinds = parsing.one_of("auto", "cuda", "cpu")
    flags = {"device": parsing.checked("init: device", str(device), kinds)} if device else {}
    # A spawned DataLoader worker runs the top of the script again, but is no rank.
    if CONFIG_VARIABLE in os.environ and hasattr(multiprocessing.current_process(), "_inheriting"):
        return Context(world.current(), None)
    if defer_term:
        signal_handlers.listen(signal.SIGTERM)
    current = world.current(flags)
    if is_first_call := _context is None:
        current.choose_device(flags.get("device", "auto"))
        if current.group_is_ours and (backend or timeout or device):
            current.end_group()
        stopper = Stopper(current)
        agentless.install_agentless_hooks(current)
        if current.config.debug:
            install_checks()
        _context = Context(current, stopper)
    if not current.has_group():
        current.start_group(backend, timeout)
    elif is_first_call:
        current.choice.fix(None if current.group_is_ours else process_group.bound_device())
    return _context


class Context:
    """One rank's view of the job. Get it from `init()`."""

    def __init__(self, current: world.World, stopper: Stopper | None) -> None:
        config = current.config
        self._world, self._stopper = current, stopper
        self.rank: int = config.rank
        self.world_size: int = config.world_size
        self.local_rank: int = config.local_rank
        self.local_world_size: int = config.local_world_size
        self.node_rank: int = config.node_rank
        self.num_nodes: int = config.num_nodes
        self.is_main: bool = config.rank == 0
        self.restart_count: int = config.restart_count
        self.master_addr: str = config.master_addr
        self.master_port: int = config.master_port
        self.interface: str | None = config.interface

    @property
    def device(self) -> torch.device:
        return self._world.device

    @property
    def backend(self) -> str:
        name = str(dist.get_backend()) if dist.is_initialized() else "undefined"
        return self._world.config.backend if name == "undefined" else name

    @property
    def store(self) -> dist.Store:
        """Return the job's store, under a prefix for the script alone. A restart empties it."""
        return dist.PrefixStore("script", self._world.store)

    def __repr__(self) -> str:
        return f"<ddplaunch rank {self.rank} of {self.world_size} on {self.device}, {self.backend}>"

    def __enter__(self) -> "Context":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:  # An error is reported first, as teardown could hang and hide it.
            self._world.end_group()

    def wrap(
        self, model: torch.nn.Module, **options: Any
    ) -> torch.nn.parallel.DistributedDataParallel:
        """Move `model` to this rank's device, and wrap it. `options` go to the wrapper."""
        device_ids = [self.device] if self.device.type == "cuda" else None
        return torch.nn.parallel.DistributedDataParallel(
            model.to(self.device), device_ids=device_ids, **options
        )

    @contextlib.contextmanager
    def main_first(self) -> Iterator[None]:
        """Run the block on rank 0 first, and then on the others. Every rank must enter."""
        store, key = self._world.store, self._world.next_key("main_first")
        if not self.is_main:
            stores.await_release(store, key)
            yield
            return
        problem = "rank 0 failed inside main_first()"
        try:
            yield
            problem = ""
        finally:
            stores.release(store, key, problem)

    def should_stop(self) -> bool:
        """Return True after a warning signal or TERM, from the same call on every rank."""
        if self._stopper is None:
            raise LaunchError("should_stop() was called outside a rank. Call it in the main loop.")
        return self._stopper.should_stop()

    def requeue(self) -> NoReturn:
        """Leave, and have the job queued again once every rank has left."""
        agentless.leave_for_requeue(self._world)
