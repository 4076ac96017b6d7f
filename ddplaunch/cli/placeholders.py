"""Find the values of `--placeholders` for this launch."""

import os
from collections.abc import Mapping

from ddplaunch import schedulers
from ddplaunch.base.errors import UsageError
from ddplaunch.base.options import Options
from ddplaunch.base.processes import OUTER_VARIABLE
from ddplaunch.detect.entry import Entry
from ddplaunch.jobs.jobfile import placeholders, snapshot_paths
from ddplaunch.plan.shape import plan_launch


def filled(entry: Entry, options: Options, env: Mapping[str, str], local_id: str) -> Entry:
    """Fill in the placeholders in the script's arguments, in the same way on every node."""
    known = placeholders.of_slurm_job(env)

    def job_outside_slurm() -> str:
        shared = (options.network.rdzv_id, env.get("TORCHELASTIC_RUN_ID"), env.get(OUTER_VARIABLE))
        if name := next((each for each in shared if each and each != "none"), None):
            return name
        if plan_launch(options, env, schedulers.detect(env)).size > 1:
            raise UsageError(
                "{job} needs a name that all of this launch's processes know. "
                "Give them the same --rdzv-id."
            )
        return local_id

    def of_the_job(name: str) -> str:
        if name == "code":
            snapshot = snapshot_paths.in_use(env)
            return snapshot.place_of(os.getcwd()) if snapshot else os.getcwd()
        defaults = {"task": "0", "name": placeholders.name_of(entry)}
        return known.get(name) or defaults.get(name) or job_outside_slurm()

    return entry._replace(arguments=placeholders.fill_in(entry.arguments, of_the_job))
