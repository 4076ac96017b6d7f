"""Run the benchmarks named on the command line, or all, and print their figures as JSON."""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from timing import CORES

PARTS = (
    "startup",
    "frameworks",
    "running",
    "diagnostics",
    "sweeps",
    "submitting",
    "recovery",
    "status",
    "on_slurm",
    "rendezvous",
    "messages",
)
CHART = Path(__file__).parents[1] / "docs/speed.svg"
BARS = {
    "Trainer, 8 ranks": "Trainer, 8 ranks, to the first step (s)",
    "Lightning, 8 ranks": "Lightning, 8 ranks, to the first step (s)",
    f"Trainer, {CORES} ranks": "Trainer, a rank a core, to the first step (s)",
    f"Trainer, restart of {CORES} ranks": "Trainer, restart, a rank a core (s)",
    f"Lightning, restart of {CORES} ranks": "Lightning, restart, a rank a core (s)",
}


def draw(figures: dict[str, Any]) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ddplaunch"})
    chart, axes = plt.subplots(figsize=(7.5, 3.4), layout="constrained")
    for shift, name, colour in ((-0.2, "ddplaunch", "#1f6fb2"), (0.2, "torchrun", "#b5b5b5")):
        medians = [figures[key][name]["median"] for key in BARS.values()]
        places = [row + shift for row in range(len(BARS))]
        bars = axes.barh(places, medians, 0.38, color=colour, label=name)
        axes.bar_label(bars, fmt="%.1f s", padding=3)
    axes.set_yticks(range(len(BARS)), list(BARS))
    axes.set_xlabel(f"seconds on {CORES} cores (median; shorter is better)")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    chart.savefig(CHART, metadata={"Date": None, "Creator": None})


def main() -> None:
    figures: dict[str, Any] = {}
    for part in sys.argv[1:] or PARTS:
        found = import_module(part).measure()
        print(json.dumps({part: found}, indent=2), flush=True)
        figures |= found
    if figures.keys() >= set(BARS.values()):
        draw(figures)


if __name__ == "__main__":
    main()
