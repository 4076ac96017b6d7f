"""Write a job's usage as one page of HTML, with its plots inside."""

import io
import re
from collections.abc import Sequence
from typing import Any

import jinja2

from ddplaunch.base.errors import UsageError
from ddplaunch.jobs.history.usage import Advice, TaskUsage
from ddplaunch.jobs.jobfile.render import TEMPLATE_FOLDERS
from ddplaunch.report import usage

_COLOURS = {
    "queued": "#c4c8cc", "starting": "#e69f00", "training": "#0072b2", "saving": "#009e73",
    "stalled": "#cc79a7", "lost": "#d55e00",
}  # fmt: skip
_MOST_PLOTTED = 8


def page(tasks: Sequence[TaskUsage], advice: Sequence[Advice], why_none: str) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATE_FOLDERS), autoescape=True
    )
    environment.filters |= {"clock": usage.clock, "size": usage.size}
    plots = [_plot(each) if each.spans else "" for each in tasks[:_MOST_PLOTTED]]
    return environment.get_template("usage.html.j2").render(
        tasks=tasks, plots=plots, advice=advice, why_none=why_none, colours=_COLOURS
    )


def _plot(task: TaskUsage) -> str:
    """Draw the timeline and the figures over time. None of the user's text goes in here."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError("--html draws with matplotlib. Run `pip install matplotlib`.") from None

    # A long wait before the first start would leave no room for the rest.
    spans = task.spans[1:] if "queued" in task.spans[0].seconds and task.spans[1:] else task.spans
    began, whole_s = spans[0].start, spans[-1].end - spans[0].start
    units = {"hours": 3600, "minutes": 60, "seconds": 1}
    unit = next((name for name, seconds in units.items() if whole_s > 3 * seconds), "seconds")
    unit_s = units[unit]
    series = [("GB on the\nfullest node", 1, 1 << 30), ("CPUs used\nby a rank", 2, 1)]
    series += [("GPUs busy,\nper cent", 3, 1)] if task.gpus else []
    figure = Figure(figsize=(9, 1.2 + 1.3 * len(series)), layout="constrained")
    rows: Any = figure.subplots(1 + len(series), sharex=True, height_ratios=[1] + [2] * len(series))
    for span in spans:
        at = span.start
        for kind, seconds in span.seconds.items():
            rows[0].broken_barh(
                [((at - began) / unit_s, seconds / unit_s)],
                (0, 1),
                color=_COLOURS[kind],
                linewidth=0,
            )
            at += seconds
    rows[0].set(yticks=[], ylabel="attempts")
    attempts = [attempt for launch in task.launches for attempt in launch.attempts]
    for row, (label, field, scale) in zip(rows[1:], series, strict=True):
        for attempt in attempts:
            points = [
                each for each in task.points if attempt.started_at <= each.at <= attempt.ended_at
            ]
            times = [(each.at - began) / unit_s for each in points]
            row.plot(times, [each[field] / scale for each in points], color=_COLOURS["training"])
        row.set(ylabel=label, ylim=(0, row.get_ylim()[1] * 1.05))
        row.grid(axis="y", color="#e6e6e6")
    for row in rows:
        row.spines[["top", "right"]].set_visible(False)
    rows[-1].set(xlabel=f"{unit} since the first start", xlim=(0, whole_s / unit_s))
    figure.savefig(
        text := io.StringIO(),
        format="svg",
        metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")),
    )
    return re.sub(r'(?s)\A.*?(?=<svg)| xmlns(:\w+)?="[^"]*"', "", text.getvalue())
