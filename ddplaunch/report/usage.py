"""Define what a launch has used, add up its nodes' reports, and put that into words."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ddplaunch.base.wire import record

HEADROOM = 1.25
_MAX_POINTS = 256
_OUT_OF_MEMORY_FACTOR = 1.5


@record
class AttemptTimes(NamedTuple):
    """Where one attempt's time went, as the lead's own node saw it."""

    started_at: float = 0
    ended_at: float = 0  # or when it was last seen
    first_step_at: float = 0  # 0 if there has been none
    saving_s: float = 0
    stalled_s: float = 0
    unsaved_s: float = 0  # of training, since the last save
    failed: bool = False


@record
class RankUse(NamedTuple):
    """What a rank and its child processes have used."""

    rank: int
    host: str
    cpu_s: float
    peak_bytes: int
    cores: float  # on average, from its first step on
    workers: int  # the most child processes that it has had at once
    worker_cores: float


@record
class GpuUsed(NamedTuple):
    host: str
    name: str
    utilisation: float  # in per cent, on average from the first step on
    peak_bytes: int


@record
class NodeUse(NamedTuple):
    """An agent's report. Apart from the three `now` fields, it covers its attempt so far."""

    attempt: int
    times: AttemptTimes
    ranks: Sequence[RankUse]
    gpus: Sequence[GpuUsed]
    launcher_cpu_s: float  # of our own processes, over all attempts
    bytes_now: int  # the most since the last report, with our own processes
    cores_now: float
    utilisation_now: float


class Point(NamedTuple):
    at: float
    node_bytes: int  # on the fullest node
    cores: float  # for each rank
    utilisation: float


class UsageRecord(NamedTuple):
    """What one launch has used. Its size does not grow with the launch's length."""

    attempts: Sequence[AttemptTimes] = []
    ranks: Sequence[RankUse] = []
    gpus: Sequence[GpuUsed] = []
    points: Sequence[Point] = []
    launcher_cpu_s: float = 0
    ranks_per_task: int = 1
    cpus_per_rank: float = 0  # those that it was given


def merged_ranks(uses: Iterable[RankUse]) -> list[RankUse]:
    """Add up each rank's attempts. Its host is the last one, and its rates the busiest one's."""
    ranks: dict[int, RankUse] = {}
    for use in uses:
        old = ranks.get(use.rank, use._replace(cpu_s=0))
        peak, cpu_s = max(old.peak_bytes, use.peak_bytes), round(old.cpu_s + use.cpu_s, 2)
        busiest = max(old, use, key=lambda each: each.cpu_s)
        ranks[use.rank] = busiest._replace(host=use.host, cpu_s=cpu_s, peak_bytes=peak)
    return sorted(ranks.values())


def merged_gpus(uses: Iterable[GpuUsed]) -> list[GpuUsed]:
    """Keep each GPU's busiest attempt, so that a short one does not make it look idle."""
    gpus: dict[tuple[str, str], GpuUsed] = {}
    for use in uses:
        old = gpus.get(use[:2], use)
        gpus[use[:2]] = GpuUsed(*use[:2], max(old[2], use[2]), max(old[3], use[3]))
    return sorted(gpus.values())


class UsageBook:
    """The lead's sum of its nodes' reports."""

    def __init__(self, lead: str, ranks_per_task: int, cpus_per_rank: float) -> None:
        self._lead, self._attempt = lead, 0
        self._closed = UsageRecord(ranks_per_task=ranks_per_task, cpus_per_rank=cpus_per_rank)
        self._latest: dict[str, NodeUse] = {}  # by member's token
        self._launcher_cpu_s: dict[str, float] = {}
        self._host_bytes: dict[str, dict[str, int]] = {}  # A host may have several members.
        self._points: list[Point] = []
        self._point_s, self._fullest_bytes = 0.5, 0

    def take(self, token: str, host: str, use: NodeUse) -> None:
        if use.attempt > self._attempt:
            self._closed, self._latest = self.record(failed=True), {}
            self._attempt, self._host_bytes = use.attempt, {}
        if use.attempt == self._attempt:
            self._latest[token], self._launcher_cpu_s[token] = use, use.launcher_cpu_s
            self._host_bytes.setdefault(host, {})[token] = use.bytes_now
            self._fullest_bytes = max(self._fullest_bytes, sum(self._host_bytes[host].values()))
            if token == self._lead:
                self._add_point(use.times.ended_at)

    def _add_point(self, now: float) -> None:
        uses = self._latest.values()
        cores = sum(use.cores_now for use in uses) / max(sum(len(use.ranks) for use in uses), 1)
        utilisation = sum(use.utilisation_now for use in uses) / len(uses)
        point = Point(now, self._fullest_bytes, round(cores, 2), round(utilisation, 1))
        self._fullest_bytes = 0
        if self._points and now < self._points[-1].at + self._point_s:
            self._points[-1] = _joined(self._points[-1], point)
        else:
            self._points.append(point)
        if len(self._points) > _MAX_POINTS:
            points, self._point_s = self._points, 2 * (now - self._points[0].at) / _MAX_POINTS
            self._points = [*map(_joined, points[:-1:2], points[1::2]), points[-1]]

    def record(self, failed: bool = False) -> UsageRecord:
        closed, uses, lead = self._closed, self._latest.values(), self._latest.get(self._lead)
        points = list(self._points)
        if points:  # Other nodes may have reported after the lead's.
            points[-1] = _joined(points[-1], points[-1]._replace(node_bytes=self._fullest_bytes))
        return closed._replace(
            attempts=[*closed.attempts, *([lead.times._replace(failed=failed)] if lead else [])],
            ranks=merged_ranks([*closed.ranks, *(rank for use in uses for rank in use.ranks)]),
            gpus=merged_gpus([*closed.gpus, *(gpu for use in uses for gpu in use.gpus)]),
            points=points,
            launcher_cpu_s=round(sum(self._launcher_cpu_s.values()), 2),
        )


def _joined(one: Point, other: Point) -> Point:
    cores, utilisation = ((a + b) / 2 for a, b in zip(one[2:], other[2:], strict=True))
    return Point(one.at, max(one[1], other[1]), round(cores, 2), round(utilisation, 1))


class Span(NamedTuple):
    """A stretch of a job's time, and how much of it went to what."""

    start: float
    end: float
    seconds: Mapping[str, float]


def spans_of(
    usage: UsageRecord, since: float, is_first: bool, is_last: bool, is_running: bool = False
) -> list[Span]:
    """Divide a launch's time from `since` on. Starting again, and unsaved training, are lost."""
    spans, has_steps = [], is_running or any(each.first_step_at for each in usage.attempts)
    for number, each in enumerate(usage.attempts):
        start = each.first_step_at or (each.ended_at if has_steps else each.started_at)
        start, end = max(start, since), max(each.ended_at, since)
        kind = "starting" if is_first and not number else "lost"
        is_followed = not is_last or number + 1 < len(usage.attempts)
        rest_s = max(end - start - each.saving_s - each.stalled_s, 0)
        lost_s = 0.0
        if is_followed and each.failed:
            lost_s = min(each.unsaved_s, rest_s) if each.first_step_at else rest_s
        parts = {"training": rest_s - lost_s, "saving": each.saving_s, "stalled": each.stalled_s}
        spans += [
            Span(since, start, {kind: start - since}),
            Span(start, end, parts | {"lost": lost_s}),
        ]
        since = end
    return spans


def total_seconds(spans: Iterable[Span]) -> dict[str, float]:
    total = dict.fromkeys(("queued", "starting", "training", "saving", "stalled", "lost"), 0.0)
    for span in spans:
        for kind, seconds in span.seconds.items():
            total[kind] = round(total[kind] + seconds, 2)
    return total


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def size(count: float) -> str:
    return f"{count / (1 << 30):.1f} GB" if count >= 1 << 30 else f"{count / (1 << 20):.0f} MB"


def memory_flag(count: float) -> str:
    megabytes = math.ceil(count / (100 << 20)) * 100
    return f"--mem={math.ceil(megabytes / 1024)}G" if megabytes > 4096 else f"--mem={megabytes}M"


def peak_bytes(usage: UsageRecord) -> int:
    return max((point.node_bytes for point in usage.points), default=0)


def summary(usage: UsageRecord, since: float) -> str:
    """Return the line with which a long job's log ends."""
    seconds = total_seconds(spans_of(usage, since, is_first=True, is_last=True))
    times = ", ".join(f"{kind} {clock(each)}" for kind, each in seconds.items() if each >= 0.5)
    cores = max((rank.cores for rank in usage.ranks), default=0)
    line = f"{times}; at most {size(peak_bytes(usage))} on a node, and {cores:.1f} CPUs for a rank"
    if usage.gpus:
        line += f"; GPUs {sum(gpu.utilisation for gpu in usage.gpus) / len(usage.gpus):.0f}% busy"
    return line


def memory_growth(usage: UsageRecord, given_bytes: int | None) -> list[str]:
    """Describe how memory grew until it ran out. `given_bytes` is None if no job limits it."""
    began = usage.attempts[-1].started_at if usage.attempts else math.inf
    if not (points := [point for point in usage.points if point.at >= began]):
        return []
    points = points[: points.index(max(points, key=lambda point: point.node_bytes)) + 1]
    shown = sorted({points[(len(points) - 1) * quarter // 4] for quarter in range(5)})
    growth = ", ".join(f"{size(each.node_bytes)} at {clock(each.at - began)}" for each in shown)
    lines = [f"memory on the fullest node: {growth}"]
    if given_bytes is not None:
        more = memory_flag(_OUT_OF_MEMORY_FACTOR * max(given_bytes, shown[-1].node_bytes))
        lines.append(f"try {more}, which is half as much again")
    return lines
