"""Read the rank that torchrun, or anything that sets its variables, has given this process."""

from collections.abc import Mapping
from typing import NamedTuple

from ddplaunch.base import parsing
from ddplaunch.base.errors import UsageError
from ddplaunch.base.options import TORCHRUN_SETTINGS

_RANK_VARIABLES = {
    "RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "ROLE_NAME", "WORLD_SIZE", "LOCAL_WORLD_SIZE",
    "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE",
}  # fmt: skip
_NEEDED = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
ADDED_VARIABLE = "DDPLAUNCH_INTERNAL_ADDED"  # what else we set for a rank, as lines of NAME=VALUE
_MPI_PREFIXES = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "MPI_LOCAL")
_RANK_PREFIXES = ("TORCHELASTIC_", "DDPLAUNCH_INTERNAL_", "DDPLAUNCH_RUN_ID")


def describes_mpi_task(name: str) -> bool:
    # Settings for MCA are the user's own.
    return name.startswith(_MPI_PREFIXES) and not name.startswith("PMIX_MCA_")


class GivenRank(NamedTuple):
    rank: int
    world_size: int
    local_rank: int | None
    local_world_size: int | None
    node_rank: int | None
    num_nodes: int | None
    run_id: str | None  # Only a launcher sets this.
    has_store: bool
    restart_count: int


def without_rank_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Drop a rank's variables, so that a launch from here does not take itself for that rank."""
    dropped = set(_RANK_VARIABLES)
    if "TORCHELASTIC_RUN_ID" in env:  # The address is then that launch's, not the user's choice.
        dropped |= {"MASTER_ADDR", "MASTER_PORT"}
    added = (line.partition("=") for line in env.get(ADDED_VARIABLE, "").splitlines())
    dropped |= {name for name, _, value in added if env.get(name) == value}
    dropped |= {name for name in env if name.startswith(_RANK_PREFIXES) or describes_mpi_task(name)}
    return {k: v for k, v in env.items() if k not in dropped or k in TORCHRUN_SETTINGS}


def _position(env: Mapping[str, str], name: str, size_name: str) -> tuple[int | None, int | None]:
    position = parsing.variable(env, name, parsing.index)
    size = parsing.variable(env, size_name, parsing.count)
    if position is not None and size is not None and position >= size:
        raise UsageError(
            f"{name}={position} does not fit {size_name}={size}. "
            f"Set {name} from 0 to {size - 1}, or unset both."
        )
    return position, size


def is_stray(env: Mapping[str, str], counts_own_ranks: bool) -> bool:
    """Tell whether the rank variables are too few to mean anything, so a launcher replaces them."""
    is_whole = all(env.get(name) for name in _NEEDED)
    return not is_whole and (counts_own_ranks or not (env.get("RANK") and env.get("WORLD_SIZE")))


def read_given_rank(env: Mapping[str, str], scheduled: bool) -> GivenRank | None:
    """Return the rank that the variables give this process, or None if they give none."""
    rank, world_size = _position(env, "RANK", "WORLD_SIZE")
    local_rank, local_world_size = _position(env, "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    node_rank, num_nodes = _position(env, "GROUP_RANK", "GROUP_WORLD_SIZE")
    has_store = env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if world_size == 1 and not has_store:
        return None  # There is nobody to meet. init() leaves these behind in a notebook.
    present = [name for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK") if name in env]
    missing = [name for name in _NEEDED if name not in env]
    if missing and present and not scheduled:  # Job scripts often export a few of them.
        raise UsageError(
            f"{present[0]} is set, but not {', '.join(missing)}. "
            f"Set all of torchrun's variables, or unset {', '.join(present)}."
        )
    if missing or rank is None or world_size is None:
        return None
    if max(local_world_size or 0, (local_rank or 0) + 1) > world_size:
        name = "LOCAL_WORLD_SIZE" if local_world_size else "LOCAL_RANK"
        raise UsageError(
            f"{name}={env[name]} does not fit WORLD_SIZE={world_size}. Correct it, or unset it."
        )
    parsing.variable(env, "MASTER_ADDR", parsing.host)
    parsing.variable(env, "MASTER_PORT", parsing.port)
    return GivenRank(
        rank=rank,
        world_size=world_size,
        local_rank=local_rank,
        local_world_size=local_world_size,
        node_rank=node_rank,
        num_nodes=num_nodes,
        run_id=env.get("TORCHELASTIC_RUN_ID"),
        has_store=has_store,
        restart_count=parsing.variable(env, "TORCHELASTIC_RESTART_COUNT", parsing.index) or 0,
    )
