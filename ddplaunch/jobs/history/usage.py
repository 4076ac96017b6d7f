"""Add up what a task has used over all its starts, and say what to ask for next time."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ddplaunch.base.ranges import ranks_named
from ddplaunch.jobs.history import records
from ddplaunch.jobs.history.records import JobFolder, LaunchRecord
from ddplaunch.jobs.history.tasks import Task
from ddplaunch.jobs.jobfile import project, units
from ddplaunch.report import usage
from ddplaunch.report.usage import HEADROOM, GpuUsed, Point, RankUse, Span, UsageRecord

_SHORTEST_S = 60
_IDLE, _WAITING = 5, 70  # a GPU's utilisation, in per cent
_SATURATED = 0.8


class Advice(NamedTuple):
    flag: str  # empty for a remark
    reason: str


class TaskUsage(NamedTuple):
    task: Task
    spans: Sequence[Span]
    seconds: Mapping[str, float]
    ranks: Sequence[RankUse]
    gpus: Sequence[GpuUsed]
    points: Sequence[Point]
    launches: Sequence[UsageRecord]

    @property
    def peak_bytes(self) -> int:
        return max(map(usage.peak_bytes, self.launches), default=0)

    @property
    def cpu_s(self) -> float:
        ours = sum(each.launcher_cpu_s for each in self.launches)
        return round(ours + sum(rank.cpu_s for rank in self.ranks), 2)

    @property
    def run_s(self) -> float:
        return sum(self.seconds.values()) - self.seconds["queued"] - self.seconds["lost"]


def of_task(task: Task) -> TaskUsage:
    folders = JobFolder.all_of(task.job)

    def read(launch: LaunchRecord) -> UsageRecord:
        name = f"{records.USAGE}{launch.task}-{launch.requeues}-{launch.key}"
        return next(filter(None, (each.read(name, UsageRecord) for each in folders)), UsageRecord())

    launches = list(map(read, task.launches))
    spans = [span for span in _spans(task, launches) if span.end > span.start]
    return TaskUsage(
        task=task,
        spans=spans,
        seconds=usage.total_seconds(spans),
        ranks=usage.merged_ranks(rank for each in launches for rank in each.ranks),
        gpus=usage.merged_gpus(gpu for each in launches for gpu in each.gpus),
        points=[point for each in launches for point in each.points],
        launches=launches,
    )


def _spans(task: Task, used: Sequence[UsageRecord]) -> Iterator[Span]:
    launches, requeues = task.launches, -1
    is_own = task.job.interactive and launches and not task.job.packed
    now = launches[0].started_at if is_own else task.job.submitted_at

    def until(moment: float, kind: str) -> Span:
        nonlocal now
        start, now = now, max(now, moment)
        return Span(start, now, {kind: now - start})

    for launch, each in zip(launches, used, strict=True):
        if launch.requeues != requeues:
            yield until(launch.job_started_at or launch.started_at, "queued")
        is_first, requeues = launch.requeues == launches[0].requeues, launch.requeues
        is_running = task.active and not launch.ended_at and requeues == task.requeues
        spans = usage.spans_of(each, now, is_first, requeues == task.requeues, is_running)
        yield from spans
        now = max([now, *(span.end for span in spans)])
        has_stepped = each.attempts and each.attempts[-1].first_step_at
        if is_running:
            yield until(
                time.time(), "training" if has_stepped else "starting" if is_first else "lost"
            )
        elif requeues < task.requeues:
            yield until(launch.ended_at, "lost")
    if task.state == "pending":
        yield until(time.time(), "queued")


def why_no_advice(tasks: Sequence[TaskUsage]) -> str:
    if tasks[0].task.job.packed:
        return "the tasks shared one job, whose needs are not those of a task"
    if cut_off := [each.task for each in tasks if each.task.state != "completed"]:
        return f"job {cut_off[0].name} has not completed, so it may have needed more"
    if not all(each.ranks and each.points for each in tasks):
        return "no figures were recorded"
    if max(each.run_s for each in tasks) < _SHORTEST_S:
        return f"a run of under {_SHORTEST_S} s is too short to tell"
    return ""


def advise(tasks: Sequence[TaskUsage]) -> list[Advice]:
    """Return what would suit the neediest of these tasks, which must have no `why_no_advice`."""
    headroom = f"and {HEADROOM - 1:.0%} is added"
    peak, run_s = max(each.peak_bytes for each in tasks), max(each.run_s for each in tasks)
    limit = units.duration(str(math.ceil(run_s * HEADROOM / 60)))
    starved = [ranks for each in tasks if (ranks := _starved(each))]
    cores = max(rank.cores for each in tasks for rank in each.ranks)
    gpus, per_task = any(each.gpus for each in tasks), tasks[0].launches[-1].ranks_per_task
    count = max(math.ceil(cores * (2 if starved else HEADROOM) * (1 if gpus else per_task)), 1)
    more = "and its loader needs more" if starved else headroom
    advice = [
        Advice(
            usage.memory_flag(peak * HEADROOM), f"a node held up to {usage.size(peak)}, {headroom}"
        ),
        Advice(
            f"--cpus-per-{'gpu' if gpus else 'task'}={count}",
            f"a rank used up to {cores:.1f} CPUs, {more}",
        ),
        Advice(f"--time={limit}", f"the whole run took {usage.clock(run_s)}, {headroom}"),
    ]
    if starved:
        reason = "use all their CPUs while the GPU waits. Raise num_workers with the CPUs."
        advice.append(Advice("", f"the loader workers of {ranks_named(starved[0])} {reason}"))
    idle = {
        f"GPU {g.name} on {g.host}" for each in tasks for g in each.gpus if g.utilisation < _IDLE
    }
    if idle:
        names = project.name_some(sorted(idle))
        advice.append(
            Advice("", f"{names} stayed idle. Ask for fewer, or check the script's device.")
        )
    return advice


def _starved(task: TaskUsage) -> list[int]:
    """Return the ranks whose workers are as busy as they can be, on a node whose GPU waits."""
    waiting = {gpu.host for gpu in task.gpus if gpu.utilisation < _WAITING}
    given = task.launches[-1].cpus_per_rank or math.inf
    return [
        rank.rank
        for rank in task.ranks
        if rank.host in waiting and rank.workers and rank.worker_cores > rank.cores / 2
        if rank.worker_cores >= _SATURATED * rank.workers or rank.cores >= _SATURATED * given
    ]
