"""Scripts that import a framework: start, restart, memory and files, beside torchrun and python."""

import json

from running import restart_seconds
from startup import files_opened, pss_mb
from timing import CORES, WORKLOADS, both, ours, seconds, side_by_side, start_times

SCRIPTS = {"Trainer": WORKLOADS / "trainer_step.py", "Lightning": WORKLOADS / "lightning_step.py"}


def times(name: str) -> dict[str, object]:
    script = SCRIPTS[name]
    python = {"python": ["python", script]}
    seconds(ours(1, script))  # warms the page cache and the bytecode
    restarting = both(CORES, "--max-restarts=1", script, "die")
    return {
        **start_times(f"{name}, 8 ranks", {**both(8, script), **python}),
        **start_times(f"{name}, a rank a core", both(CORES, script)),
        f"{name}, restart, a rank a core (s)": side_by_side(restarting, restart_seconds),
    }


def sizes() -> dict[str, object]:
    trainer = both(8, SCRIPTS["Trainer"])
    lightning = both(8, SCRIPTS["Lightning"])
    return {
        "Trainer, summed PSS, 8 ranks (MB)": side_by_side(trainer, pss_mb, rounds=1),
        "Lightning, summed PSS, 8 ranks (MB)": side_by_side(lightning, pss_mb, rounds=1),
        "Trainer, files opened, 8 ranks": side_by_side(trainer, files_opened, rounds=1),
    }


def measure() -> dict[str, object]:
    return times("Trainer") | times("Lightning") | sizes()


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
