"""Scripts that import a framework: start, restart, memory and files, beside torchrun and python."""

import json

from running import restart_seconds
from startup import files_opened, pss_mb
from timing import CORES, WORKLOADS, Command, ours, seconds, side_by_side, torchrun

SCRIPTS = {"Trainer": WORKLOADS / "trainer_step.py", "Lightning": WORKLOADS / "lightning_step.py"}


def both(ranks: int, *words: object) -> dict[str, Command]:
    return {"ddplaunch": ours(ranks, *words), "torchrun": torchrun(ranks, *words)}


def measure() -> dict[str, object]:
    figures: dict[str, object] = {}
    for name, script in SCRIPTS.items():
        python = {"python": ["python", script]}
        seconds(python["python"])  # warms the page cache and the bytecode
        figures[f"{name}, 8 ranks (s)"] = side_by_side({**both(8, script), **python})
        figures[f"{name}, a rank a core (s)"] = side_by_side(both(CORES, script))
        restarting = both(CORES, "--max-restarts=1", script, "die")
        figures[f"{name}, restart, a rank a core (s)"] = side_by_side(restarting, restart_seconds)
    trainer = both(8, SCRIPTS["Trainer"])
    figures["Trainer, summed PSS, 8 ranks (MB)"] = side_by_side(trainer, pss_mb, rounds=1)
    figures["Trainer, files opened, 8 ranks"] = side_by_side(trainer, files_opened, rounds=1)
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
