"""This package speaks to Slurm, mpirun and torchrun, behind the classes of `interface.py`.

It may import `detect` and `base`.
"""

import os
from collections.abc import Mapping

from ddplaunch.schedulers import mpi, others, packed
from ddplaunch.schedulers.interface import Allocation
from ddplaunch.schedulers.slurm import allocation as slurm
from ddplaunch.schedulers.slurm.inherited import without_inherited

__all__ = ["current", "detect", "without_inherited"]


def current() -> Allocation:
    return detect(without_inherited(os.environ))


def detect(env: Mapping[str, str]) -> Allocation:
    """Return the innermost allocation, since mpirun may run inside a Slurm job."""
    if not (outer := slurm.detect(env)):
        outer = Allocation()
        outer.nodes = others.detect(env)
    return packed.detect(env, outer) or mpi.detect(env, outer) or outer
