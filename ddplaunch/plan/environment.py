"""Decide the variables that all of a node's ranks share, and that torch reads on import."""

from collections.abc import Mapping

from ddplaunch.detect.machine import VISIBILITY_VARIABLES
from ddplaunch.options import Options
from ddplaunch.plan.devices import LocalRanks
from ddplaunch.schedulers.base import RankPlace, Scheduler
from ddplaunch.schedulers.torchrun import describes_mpi_task

SECRET_VARIABLE = "DDPLAUNCH_SECRET"
RUN_ID_VARIABLE = "DDPLAUNCH_RUN_ID"
DEBUG_VARIABLES = {
    "TORCH_DISTRIBUTED_DEBUG": "DETAIL",
    "TORCH_CPP_LOG_LEVEL": "INFO",
    "GLOO_LOG_LEVEL": "DEBUG",
    "NCCL_DEBUG": "INFO",
}
_OF_EACH_RANK = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "ROLE_NAME", "MASTER_ADDR", "MASTER_PORT"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE", RUN_ID_VARIABLE),
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"),
    *("TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_SIGNALS_TO_HANDLE"),
    *("TORCH_NCCL_ASYNC_ERROR_HANDLING", "ACCELERATE_USE_CPU"),
    *("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"),
)


def set_after_fork(scheduler: Scheduler, local: LocalRanks | None) -> list[str]:
    """The names of the variables that a rank may be given, in any attempt."""
    narrowed = local is None or any(device.narrowed for device in local.devices)
    theirs = scheduler.rank_variables(RankPlace(0, 0, 1, [0], "1", 0, 1, "any"))
    return [*_OF_EACH_RANK, *theirs, *(VISIBILITY_VARIABLES if narrowed else ())]


def node_environment(env: Mapping[str, str], local: LocalRanks, options: Options) -> dict[str, str]:
    def is_dropped(name: str) -> bool:
        # MPI's variables describe one task, and it would take each rank for that task.
        misleads = len(local.devices) > 1 and describes_mpi_task(name)
        return misleads or name.startswith((SECRET_VARIABLE, "DDPLAUNCH_INTERNAL_"))

    defaults = {"OMP_NUM_THREADS": str(local.threads), **(DEBUG_VARIABLES if options.debug else {})}
    return defaults | {name: value for name, value in env.items() if not is_dropped(name)}
