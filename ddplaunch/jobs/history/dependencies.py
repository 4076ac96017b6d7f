"""Carry Slurm's dependencies over to the latest try of a job that has been resubmitted."""

import re
from collections.abc import Sequence

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError, say
from ddplaunch.jobs.history.job_index import JobIndex
from ddplaunch.jobs.history.tasks import Task, name_of
from ddplaunch.schedulers.slurm import queue

_ID = r"(\d+)(?:_(\d+|\*))?(\+\d+)?"


def renewed(dependency: str, index: JobIndex, own_task: str = "") -> str:
    """Return a dependency on the latest tries of its jobs, less those that have succeeded."""
    conditions, joint = [], "?" if "?" in dependency else ","
    for condition in filter(None, re.sub(r"\(\w+\)", "", dependency).split(joint)):
        kind, *names = condition.split(":")
        if not names:
            conditions.append(condition)
        for name in names:
            if not (waits := _waits_for(kind, name, index, own_task)) and joint == "?":
                return ""
            conditions += waits
    return joint.join(conditions)


def _waits_for(kind: str, name: str, index: JobIndex, own_task: str) -> list[str]:
    if not (match := re.fullmatch(_ID, name)):
        return [f"{kind}:{name}"]
    task = own_task if kind == "aftercorr" else (match[2] or "").strip("*")
    with ignoring(LaunchError):  # It may be another user's job.
        tasks = index.latest_tries(index.find(name_of(match[1], task))[1])
        kind = "afterok" if kind == "aftercorr" and task else kind
        left = [each for each in tasks if not _is_met(kind, each)]
        names = _names(left, index) if not task else [each.name for each in left]
        return [f"{kind}:{each}{match[3] or ''}" for each in names]
    return [f"{kind}:{name}"]


def _is_met(kind: str, task: Task) -> bool:
    if kind in ("afterok", "aftercorr"):
        return task.state == "completed"
    return task.has_failed if kind == "afternotok" else not task.active


def _names(tasks: Sequence[Task], index: JobIndex) -> list[str]:
    """Name a whole job where that means the same, since a list of tasks may be very long."""
    names = []
    for job in {each.job.job_id: each.job for each in tasks}.values():
        ours = [each.name for each in tasks if each.job.job_id == job.job_id]
        is_whole = job.packed or not any(each.resubmitted_as for each in index.tasks([job]))
        names += [job.job_id] if is_whole else ours
    return names


def redirect_waiting(replaced: Sequence[Task], new_id: str, index: JobIndex) -> None:
    """Have the jobs that waited for the `replaced` tasks wait for their resubmission."""
    cluster, old_ids = replaced[0].job.cluster, {task.job.job_id for task in replaced}
    index.refresh()
    waiting: dict[str, tuple[str, str]] = {}
    for row in index.rows_on(cluster):
        named = {found[0] for found in re.findall(_ID, row["Dependency"])}
        if row["State"] == "PENDING" and named & old_ids and row["ArrayJobID"] != new_id:
            task = row["ArrayTaskID"]  # An array's tasks may have come to differ.
            is_own = "aftercorr" in row["Dependency"] or row["JobID"] != row["ArrayJobID"]
            waiting[name_of(row["ArrayJobID"], task if is_own else "")] = row["Dependency"], task
    # An order for a whole array comes first, so that those for single tasks correct it.
    for name, (dependency, task) in sorted(waiting.items(), key=lambda each: "_" in each[0]):
        dependency = renewed(dependency, index, task)
        try:
            queue.set_dependency(name, dependency, index.env_for(cluster))
            say(f"job {name} now waits for {dependency or 'nothing'}")
        except LaunchError as error:
            say(f"warning: job {name} still waits for the old job ({error}). Resubmit it too.")
