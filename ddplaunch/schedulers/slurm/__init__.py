"""All that is known of Slurm, job files aside."""

from collections.abc import Mapping

from ddplaunch.schedulers.base import Allocation


def detect(env: Mapping[str, str]) -> Allocation | None:
    if "SLURM_JOB_ID" not in env:
        return None
    from ddplaunch.schedulers.slurm.allocation import Slurm

    return Slurm(env)
