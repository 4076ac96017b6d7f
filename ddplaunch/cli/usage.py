"""`ddplaunch usage JOB` says where a job's time and memory went, and what to ask for next time."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ddplaunch.base.errors import LaunchError
from ddplaunch.cli.parser import command_parser
from ddplaunch.cli.table import print_lines, printable, table
from ddplaunch.jobs.history import usage
from ddplaunch.jobs.history.job_index import JobIndex
from ddplaunch.jobs.history.usage import Advice, TaskUsage
from ddplaunch.report.usage import clock, size, total_seconds

FORMAT_VERSION = 1
_MOST_ROWS = 32


def main(arguments: Sequence[str], env: Mapping[str, str]) -> int:
    parser = command_parser("usage", "Show where a job's time and memory went.")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--html", metavar="FILE", help="also write a page with plots")
    parsed = parser.parse_args(arguments)
    index = JobIndex(env)
    found = index.latest_tries(index.find(parsed.job)[1])
    tasks = [usage.of_task(task) for task in found if task.task or not found[1:]]
    completed = [each for each in tasks if each.task.state == "completed"]
    # A task that ran out of memory or time has needed more than those that completed.
    is_cut = any(each.task.state in ("timeout", "out of memory") for each in tasks)
    why_none = usage.why_no_advice(tasks if is_cut or not completed else completed)
    advice = [] if why_none else usage.advise(completed)
    if parsed.html:
        from ddplaunch.jobs.history.usage_page import page  # It loads Jinja.

        try:
            Path(parsed.html).write_text(page(tasks, advice, why_none), "utf-8", "replace")
        except OSError as error:
            raise LaunchError(
                f"cannot write {parsed.html}: {error.strerror}. Name another file."
            ) from None
    if parsed.json:
        whole = {
            "version": FORMAT_VERSION,
            **_fields(tasks),
            "advice": [each._asdict() for each in advice],
        }
        each_task = [{"id": each.task.name, **_fields([each])} for each in tasks]
        print(json.dumps(whole | {"tasks": each_task} if tasks[1:] else whole))
    else:
        figures = _of_sweep(tasks) if tasks[1:] else _of_task(tasks[0])
        print_lines([*figures, "", *_next_time(advice, why_none)])
    return 0


def _fields(tasks: Sequence[TaskUsage]) -> dict[str, object]:
    return {
        "seconds": total_seconds(span for each in tasks for span in each.spans),
        "cpu_seconds": round(sum(each.cpu_s for each in tasks), 2),
        "peak_node_memory_bytes": max(each.peak_bytes for each in tasks),
        "ranks": [
            {
                "rank": rank.rank,
                "host": rank.host,
                "cpu_seconds": rank.cpu_s,
                "peak_memory_bytes": rank.peak_bytes,
                "cpus_used": rank.cores,
            }
            for each in tasks
            for rank in each.ranks
        ],
        "gpus": [
            {"host": host, "gpu": name, "utilisation": busy, "peak_memory_bytes": peak}
            for each in tasks
            for host, name, busy, peak in each.gpus
        ],
    }


def _of_task(used: TaskUsage) -> Iterator[str]:
    task, whole_s = used.task, sum(used.seconds.values()) or 1
    yield printable(f"Job {task.name} ({task.job.name}): {task.state}")
    yield ""
    times = ([kind, clock(each), f"{each / whole_s:.0%}"] for kind, each in used.seconds.items())
    yield from table(("TIME", "", ""), times)
    ranks = [
        [str(rank.rank), rank.host, clock(rank.cpu_s), f"{rank.cores:.1f}", size(rank.peak_bytes)]
        for rank in used.ranks
    ]
    yield from _part(("RANK", "HOST", "CPU TIME", "CPUS", "PEAK MEMORY"), ranks)
    gpus = [
        [gpu.name, gpu.host, f"{gpu.utilisation:.0f}%", size(gpu.peak_bytes)] for gpu in used.gpus
    ]
    yield from _part(("GPU", "HOST", "BUSY", "PEAK MEMORY"), gpus)


def _of_sweep(tasks: Sequence[TaskUsage]) -> list[str]:
    headings = ["JOB", "STATE", *map(str.upper, tasks[0].seconds), "CPU TIME", "PEAK MEMORY"]
    rows = [
        [
            each.task.name,
            each.task.state,
            *map(clock, [*each.seconds.values(), each.cpu_s]),
            size(each.peak_bytes),
        ]
        for each in tasks
    ]
    return _part(headings, rows)[1:]


def _part(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    more = [f"and {len(rows) - _MOST_ROWS} more; see --json"] if rows[_MOST_ROWS:] else []
    return ["", *table(headings, rows[:_MOST_ROWS]), *more] if rows else []


def _next_time(advice: Sequence[Advice], why_none: str) -> list[str]:
    if why_none:
        return [f"There is no advice: {why_none}."]
    flags = " ".join(each.flag for each in advice if each.flag)
    reasons = (
        f"  {each.flag}: {each.reason}" if each.flag else f"  {each.reason}" for each in advice
    )
    return [f"Next time: {flags}", *map(printable, reasons)]
