"""Ask Slurm what a shell's job holds, and plan the step that uses all of it."""

import shutil
import sys
from collections.abc import Mapping, Sequence

from ddplaunch.errors import LaunchError
from ddplaunch.options import Options
from ddplaunch.plan.shape import Launch
from ddplaunch.schedulers.slurm import commands
from ddplaunch.schedulers.slurm.env import Job, read_components
from ddplaunch.schedulers.slurm.srun_line import Step, count_gpus, guess_gpus, plan_step


def without_srun(launch: Launch, env: Mapping[str, str]) -> Launch | None:
    """In a container that has no srun, a job of one node runs in place."""
    assert launch.job is not None
    if shutil.which("srun", path=env.get("PATH")):
        return None
    components = read_components(launch.job, env)
    if (nodes := sum(component.nodes for component in components)) > 1:
        raise LaunchError(
            f"job {launch.job.id} has {nodes} nodes, but srun is not on PATH here. Put srun "
            "outside the container: `srun apptainer exec IMAGE ddplaunch train.py`."
        )
    reason = f"job {launch.job.id} has one node, and there is no srun"
    return Launch("local", reason, launch.job, job_tasks=components[0].tasks_per_node[0])


def find_step(job: Job, options: Options, arguments: Sequence[str], env: Mapping[str, str]) -> Step:
    components = read_components(job, env)
    # A heterogeneous job shows all its parts; an array task shows one record under another id.
    records = commands.show("job", job.id, env)
    by_id = {record.get("JobId"): record for record in records}
    gpus = []
    for group, component in enumerate(components):
        record = by_id.get(component.job_id) or (records[0] if len(records) == 1 else {})
        gres = record.get("JOB_GRES")
        gpus.append(guess_gpus(component, group, env) if gres is None else count_gpus(gres))
    return plan_step(
        components, gpus, options, env, [sys.executable, "-m", "ddplaunch", *arguments]
    )
