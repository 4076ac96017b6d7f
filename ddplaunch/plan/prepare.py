"""Gather all that a process can know of its own part before the rendezvous.

A run, a dry run and init() share this preparation. It includes the variables that all of a node's
ranks share, and that torch reads on import.
"""

import os
from collections.abc import Mapping
from typing import NamedTuple

from ddplaunch.base.errors import LaunchError
from ddplaunch.base.options import TASKS_VARIABLE, Logging, Options
from ddplaunch.detect.machine import read_machine
from ddplaunch.detect.topology import read_topology
from ddplaunch.plan.devices import LocalRanks, plan_devices
from ddplaunch.plan.shape import Launch
from ddplaunch.schedulers.torchrun import describes_mpi_task

SECRET_VARIABLE = "DDPLAUNCH_SECRET"
RUN_ID_VARIABLE = "DDPLAUNCH_RUN_ID"
DEBUG_VARIABLES = {
    "TORCH_DISTRIBUTED_DEBUG": "DETAIL",
    "TORCH_CPP_LOG_LEVEL": "INFO",
    "GLOO_LOG_LEVEL": "DEBUG",
    "NCCL_DEBUG": "INFO",
}
_MOST_COMPILE_THREADS = 32  # Inductor's own limit


class Setup(NamedTuple):
    launch: Launch
    options: Options
    env: Mapping[str, str]
    host: str
    local: LocalRanks
    problem: LaunchError | None = None  # why it cannot run, which its peers must be told

    def failing(self, problem: LaunchError) -> "Setup":
        return self._replace(local=_NO_RANKS, problem=problem)

    def checked(self) -> "Setup":
        if self.problem:
            raise self.problem
        return self


_NO_RANKS = LocalRanks((), 1, "", "")


def prepare(launch: Launch, options: Options, env: Mapping[str, str]) -> Setup:
    machine = read_machine(env, launch.allocation.grant())
    setup = Setup(launch, options, env, machine.host, _NO_RANKS)
    topology = None
    if options.placement.numa_binding and hasattr(os, "sched_getaffinity"):
        topology = read_topology(machine.gpus, env, os.sched_getaffinity(0))
    try:
        return setup._replace(local=plan_devices(launch, options.placement, machine, topology))
    except LaunchError as problem:
        return setup.failing(problem)


def thread_variables(local: LocalRanks) -> dict[str, str]:
    variables = {"OMP_NUM_THREADS": str(local.threads)}
    # Inductor counts its workers on import, which may come before a rank is bound to its CPUs.
    if bound := [len(device.cpus) for device in local.devices if device.cpus]:
        variables["TORCHINDUCTOR_COMPILE_THREADS"] = str(min(*bound, _MOST_COMPILE_THREADS))
    return variables


def node_environment(env: Mapping[str, str], local: LocalRanks, logging: Logging) -> dict[str, str]:
    def is_dropped(name: str) -> bool:
        # MPI's variables describe one task, so MPI would take each rank for that task.
        misleads = len(local.devices) > 1 and describes_mpi_task(name)
        return misleads or name.startswith((SECRET_VARIABLE, TASKS_VARIABLE, "DDPLAUNCH_INTERNAL_"))

    defaults = thread_variables(local) | (DEBUG_VARIABLES if logging.debug else {})
    return defaults | {name: value for name, value in env.items() if not is_dropped(name)}
