"""All that is known of Slurm, job files aside."""

from collections.abc import Mapping

from ddplaunch.schedulers.base import Scheduler


def detect(env: Mapping[str, str]) -> Scheduler | None:
    if "SLURM_JOB_ID" not in env:
        return None
    from ddplaunch.schedulers.slurm.scheduler import Slurm

    return Slurm(env)
