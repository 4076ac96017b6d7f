"""Decide the variables that all of a node's ranks share, and that torch reads on import."""

from collections.abc import Mapping

from ddplaunch.base.options import Logging
from ddplaunch.plan.devices import LocalRanks
from ddplaunch.schedulers.torchrun import describes_mpi_task

SECRET_VARIABLE = "DDPLAUNCH_SECRET"
RUN_ID_VARIABLE = "DDPLAUNCH_RUN_ID"
DEBUG_VARIABLES = {
    "TORCH_DISTRIBUTED_DEBUG": "DETAIL",
    "TORCH_CPP_LOG_LEVEL": "INFO",
    "GLOO_LOG_LEVEL": "DEBUG",
    "NCCL_DEBUG": "INFO",
}


def node_environment(env: Mapping[str, str], local: LocalRanks, logging: Logging) -> dict[str, str]:
    def is_dropped(name: str) -> bool:
        # MPI's variables describe one task, so MPI would take each rank for that task.
        misleads = len(local.devices) > 1 and describes_mpi_task(name)
        return misleads or name.startswith((SECRET_VARIABLE, "DDPLAUNCH_INTERNAL_"))

    defaults = {"OMP_NUM_THREADS": str(local.threads), **(DEBUG_VARIABLES if logging.debug else {})}
    return defaults | {name: value for name, value in env.items() if not is_dropped(name)}
