"""This process's place in the job: its rank, its store, its device and its process group."""

import functools
import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ddplaunch.base import wire
from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError
from ddplaunch.detect.machine import driver_has_started
from ddplaunch.plan.devices import needs_gpus
from ddplaunch.plan.rank_config import CONFIG_VARIABLE, RankConfig
from ddplaunch.rank import agent_pipe
from ddplaunch.rank.api import devices, stores
from ddplaunch.rank.hooks import own_rendezvous, process_group
from ddplaunch.schedulers import without_inherited

entered: "World | None" = None
_TORCH_TIMEOUTS = (None, timedelta(minutes=30), timedelta(minutes=10))  # Gloo's and NCCL's


def current(flags: Mapping[str, str] | None = None) -> "World":
    """Return the place that an agent gave us, or else find one. `flags` are init()'s options."""
    global entered
    if entered is None:
        env = without_inherited(os.environ)
        config = wire.decode(env[CONFIG_VARIABLE]) if CONFIG_VARIABLE in env else None
        if config and config.launch_id == env.get("TORCHELASTIC_RUN_ID"):
            entered = World(config)
        else:
            from ddplaunch.rank.api.join import join  # A rank with an agent needs no rendezvous.

            joined = join(env, flags or {})
            entered = World(joined.config)
            entered.after_leaving.append(joined.outlast_peers)
    return entered


class World:
    def __init__(self, config: RankConfig) -> None:
        self.config = config
        # torchrun keeps its store across restarts.
        self.prefix = f"ddplaunch/{config.restart_count}"
        self.groups_started = 0
        self.group_is_ours = False  # we have started it, before the script or in init()
        self.too_late: tuple[str, ...] = ()  # the variables that our early group has read
        self.connect_timeout: timedelta | None = None  # NCCL has none for its first collective
        self.choice = devices.DeviceChoice(config)
        self.before_leaving: list[Callable[[], None]] = []
        self.after_leaving: list[Callable[[], None]] = []
        self._pid, self._has_left = os.getpid(), False
        process_group.spare_in_forks(lambda: self.group_is_ours)
        process_group.wrap_init(self._init_for_script)
        own_rendezvous.install(
            own_rendezvous.Place(
                config.master_addr, config.master_port, config.restart_count, config.rank
            )
        )

    @functools.cached_property
    def store(self) -> dist.Store:
        """The job's store, under a prefix that keeps this attempt's keys apart."""
        return dist.PrefixStore(self.prefix, stores.connect_store(self.config))

    @property
    def device(self) -> torch.device:
        return self.choice.device

    def choose_device(self, kind: str) -> None:
        """Apply init(device=...), which comes after an agent has made the plan."""
        if kind == "cuda" and self.config.gpu is None:
            raise LaunchError(
                'init(device="cuda"), but this rank has no GPU. Ask for one, or drop the argument.'
            )
        if kind == "cpu" and self.config.gpu is not None:
            backend = "gloo" if needs_gpus(self.config.backend) else self.config.backend
            on_cpu = 'init(device="cpu") keeps it on the CPU'
            self.config = self.config._replace(
                gpu=None, gpu_id=None, backend=backend, no_nccl=on_cpu
            )
            self.choice = devices.DeviceChoice(self.config)

    @staticmethod
    def has_group() -> bool:
        return dist.is_initialized()

    def next_key(self, name: str) -> str:
        """Return a key that is the same on every rank's nth call."""
        return stores.next_key(self.store, name, self.config.rank)

    def start_group(
        self,
        backend: str | None = None,
        timeout: timedelta | None = None,
        before_script: bool = False,
    ) -> None:
        if before_script:  # --timeout is for the script, not for a node that imports slowly.
            stores.meet(self.store, "started", self.config.world_size)
        self.end_group()
        backend = backend or self.config.backend
        arguments = self._meet({"backend": backend, "timeout": timeout})
        if not before_script:
            self.choice.fix()
        if self._uses_nccl(backend):
            process_group.give_barrier_a_device()
            self._init(arguments | process_group.connect_late(self.device))
            process_group.bind_at_first_use(dist.group.WORLD)
            self.connect_timeout = arguments["timeout"]
        else:
            self._init(arguments)
        self.group_is_ours = True
        self.choice.offer()
        if before_script and self._uses_nccl(backend):
            self.too_late = ("TORCH_NCCL_", "CUDA_") if driver_has_started() else ("TORCH_NCCL_",)

    def end_group(self) -> None:
        if self.has_group():
            dist.destroy_process_group()
        self.group_is_ours, self.connect_timeout = False, None

    def _init_for_script(self, arguments: dict[str, Any]) -> None:
        """Serve the script's call of init_process_group, on our store if it is for all ranks."""
        if self.group_is_ours:
            self.end_group()
        scheme = str(arguments.get("init_method") or "env:").partition(":")[0]
        own_store = scheme not in ("env", "tcp") or arguments.get("store") is not None
        rank, size = (self._asked(name, arguments) for name in ("rank", "world_size"))
        is_other_size = size != self.config.world_size
        if is_other_size and not own_store and self.is_this_process() and self.config.rank == 0:
            agent_pipe.warn(
                f"the script starts a group of {size}, but the job has {self.config.world_size} "
                "ranks. To use them all, pass no world_size, and leave WORLD_SIZE as it is."
            )
        skips_our_store = own_store or arguments.get("backend") in ("mpi", "fake")
        if skips_our_store or is_other_size or self.has_group() or not self.is_this_process():
            process_group.torch_init(self._with_timeout(arguments))
            self.groups_started += 1
            return
        arguments["rank"] = rank
        if arguments.get("backend") is None and self.config.backend != "nccl":
            arguments["backend"] = self.config.backend
        uses_nccl = self._uses_nccl(arguments.get("backend") or self._default_backend())
        if uses_nccl:
            self.choice.check()
        agreed = self._meet(arguments)
        self._init(agreed)
        bound = process_group.bound_device()
        # Under torchrun, ranks that choose no GPU would all take GPU 0, which NCCL refuses.
        if uses_nccl or self.config.gpu_is_named:
            self.choice.offer(bound)
        if uses_nccl and not bound:
            process_group.give_barrier_a_device()
            if agreed.get("timeout") != arguments.get("timeout"):
                self.connect_timeout = agreed["timeout"]

    def _default_backend(self) -> str:
        return self.config.backend if torch.backends.cuda.is_built() else "gloo"

    def _uses_nccl(self, backend: str) -> bool:
        return "nccl" in backend.lower() and not self.config.no_nccl

    def _asked(self, name: str, arguments: Mapping[str, Any]) -> int:
        """Return the rank or the world size that torch would take from this call."""
        if arguments.get(name) not in (-1, None):
            return int(arguments[name])
        return int(os.environ.get(name.upper()) or getattr(self.config, name))

    def _with_timeout(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Put --timeout in place of torch's default, which frameworks pass on unasked."""
        if self.config.recovery.timeout and arguments.get("timeout") in _TORCH_TIMEOUTS:
            return arguments | {"timeout": timedelta(seconds=self.config.recovery.timeout)}
        return arguments

    def _meet(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Wait for all ranks, and return the arguments that start their group on our store."""
        config = self.config
        if needs_gpus(str(arguments.get("backend"))) and config.no_nccl:
            raise LaunchError(
                f"the script asks for NCCL, which needs a GPU for each rank, but {config.no_nccl}. "
                'Ask for GPUs, as with --gpus-per-node=2, or use the backend "gloo".'
            )
        arguments = self._with_timeout(arguments)
        self.store.set_timeout(arguments.get("timeout") or dist.constants.default_pg_timeout)
        # The prefix is new each time, since a destroyed group's keys would mislead a late rank.
        key = self.next_key("group")
        rank = arguments.get("rank", config.rank)
        if not 0 <= rank < config.world_size or self.store.add(f"{key}/rank/{rank}", 1) > 1:
            raise LaunchError(
                f"init_process_group was given rank={rank}, which is not free among the job's "
                f"{config.world_size}. Pass no rank, and leave RANK as it is."
            )
        with self.choice.compared(self.store, f"{key}/choices/{config.node_rank}"):
            stores.meet(self.store, f"{key}/before", config.world_size)
        place = {"init_method": None, "rank": rank, "world_size": config.world_size}
        return arguments | place | {"store": dist.PrefixStore(key, self.store)}

    def _init(self, arguments: dict[str, Any]) -> None:
        process_group.torch_init(arguments)
        self.groups_started += 1
        # Otherwise a rank with nothing to do could leave while its peers are still connecting.
        stores.meet(arguments["store"], "ddplaunch/after", self.config.world_size)

    def call_off_group(self) -> None:
        """Tell the peers if this rank ends without a group, so that they do not wait for it."""
        if not self.groups_started and self.config.world_size > 1:
            with ignoring(RuntimeError):
                problem = f"rank {self.config.rank} ended without starting the process group"
                stores.release(self.store, "group/1/before", problem)

    def has_met_peers(self) -> bool:
        """Tell whether a group has started, here or in a process that a rank has started."""
        met = own_rendezvous.met_key(self.config.restart_count)
        return bool(self.groups_started) or stores.connect_store(self.config).check([met])

    def is_this_process(self) -> bool:
        return os.getpid() == self._pid

    def leave(self, end_group: Callable[[], None] | None = None) -> None:
        """End what is ours. A group of the script's own stays, since a finaliser may use it."""
        if self._has_left:
            return
        self._has_left = True
        while self.before_leaving:
            self.before_leaving.pop()()
        if self.group_is_ours:
            (end_group or self.end_group)()
        while self.after_leaving:
            self.after_leaving.pop()()
