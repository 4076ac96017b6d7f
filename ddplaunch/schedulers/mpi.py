"""Detect the mpirun of Open MPI and of MPICH. Its own channel is left to the script's MPI."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ddplaunch.base import parsing
from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import UsageError
from ddplaunch.detect.machine import Grant
from ddplaunch.schedulers.interface import Allocation, Task


class _Origin(NamedTuple):
    identity: str
    names: list[str]  # of the host where mpirun runs, which most often has rank 0 too


def _open_mpi_origin(env: Mapping[str, str]) -> _Origin | None:
    if "PMIX_NAMESPACE" not in env:
        return None
    # Before version 5 the namespace has 16 random bits, so the job's key is needed too.
    key = env.get("OMPI_MCA_orte_precondition_transports", "")
    found = re.search(r"tcp://([^:;]+)", env.get("OMPI_MCA_orte_hnp_uri", ""))
    return _Origin(f"{env['PMIX_NAMESPACE']}/{key}", found[1].split(",") if found else [])


def _hydra_origin(env: Mapping[str, str]) -> _Origin | None:
    """Identify an MPICH job by the address at which its mpirun listens.

    No variable names the job, but each host's proxy has that address on its command line.
    """
    import psutil  # Each rank loads this module, and must not get psutil unasked.

    with ignoring(psutil.Error):
        for ancestor in psutil.Process().parents():
            if found := re.search(r"--control-port (\S+):\d+", " ".join(ancestor.cmdline())):
                return _Origin(found[0], [found[1]])
    return None


class _Flavour(NamedTuple):
    name: str
    variables: list[str]  # of the rank, the size, the local rank and the local size
    origin: Callable[[Mapping[str, str]], _Origin | None]


_OPEN_MPI = [f"OMPI_COMM_WORLD_{end}" for end in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
_MPICH = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]
_FLAVOURS = (
    _Flavour("Open MPI", _OPEN_MPI, _open_mpi_origin),
    _Flavour("MPICH", _MPICH, _hydra_origin),
)
# Above 1, each says that a launcher has started several copies of this process.
_SIZES = (
    "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "PALS_LOCAL_SIZE", "FLUX_JOB_SIZE",
    "JSM_NAMESPACE_SIZE",
)  # fmt: skip
# Above 0, so does each of these, for launchers that give no size.
_RANKS = ("PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE")
_OF_THE_JOB = """
    job_id requeues grace_s job memory_bytes job_words run_id log_folder shares_folder
    rank_variables
""".split()


def detect(env: Mapping[str, str], outer: Allocation) -> Allocation | None:
    """Return the allocation of an mpirun that started this process, or None.

    If a launcher of this kind says too little, mark `outer` as unjoinable.
    """
    signs = [
        name
        for names, alone in ((_SIZES, 1), (_RANKS, 0))
        for name in names
        if env.get(name, "").isdecimal() and int(env[name]) > alone and not outer.has_set(name)
    ]
    # PALS gives no size, so its rank 0 is alone only if the job has one node.
    if "PALS_RANKID" in env and not (outer.nodes and outer.nodes.size == 1):
        signs.append("PALS_RANKID")
    for flavour in _FLAVOURS:
        complete = flavour.variables[1] in signs and all(name in env for name in flavour.variables)
        if complete and (origin := flavour.origin(env)):
            return Mpi(_read_task(flavour, origin, env), origin.names, outer)
    outer.unjoinable = f"{signs[0]}={env[signs[0]]}" if signs else None
    return None


def _read_task(flavour: _Flavour, origin: _Origin, env: Mapping[str, str]) -> Task:
    rank, size, local_rank, local_size = (
        parsing.checked(name, env[name], parsing.index) for name in flavour.variables
    )
    if not (rank < size and local_rank < local_size <= size):
        values = ", ".join(f"{name}={env[name]}" for name in flavour.variables)
        raise UsageError(f"{values} contradict each other. Leave them as mpirun sets them.")
    return Task(
        identity=f"mpi/{origin.identity}",
        name=f"{flavour.name}'s mpirun",
        rank=rank,
        rank_variable=flavour.variables[0],
        size=size,
        local_rank=local_rank,
        local_size=local_size,
        one_per_node=local_size == 1,  # This host cannot see the others' counts.
        leads=rank == 0,
    )


class Mpi(Allocation):
    """An allocation whose tasks mpirun has started. Any job around it supplies the other facts."""

    signals_every_process = True

    def __init__(self, task: Task, mpirun_names: list[str], outer: Allocation) -> None:
        self._task, self.lead_names, self._outer = task, mpirun_names, outer
        for name in _OF_THE_JOB:
            setattr(self, name, getattr(outer, name))
        self.advice = outer.advice._replace(
            more_cpus="Give mpirun --bind-to none",
            find_lead="Start from a folder that all hosts share, or set MASTER_ADDR to its name. ",
        )

    @property
    def task(self) -> Task:
        return self._task

    def grant(self) -> Grant:
        # mpirun may hand on the first host's name, and gives no task a GPU of its own.
        return self._outer.grant()._replace(host=None, gpus_per_task=0)
