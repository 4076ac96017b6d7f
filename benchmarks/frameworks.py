"""Scripts that import a framework: start, restart, memory and files, beside torchrun and python."""

import functools
import json

from running import restart_seconds
from startup import files_opened, pss_mb
from timing import CORES, WORKLOADS, both, ours, seconds, side_by_side

SCRIPTS = {"Trainer": WORKLOADS / "trainer_step.py", "Lightning": WORKLOADS / "lightning_step.py"}


def times(name: str) -> dict[str, object]:
    script = SCRIPTS[name]
    python = {"python": ["python", script]}
    seconds(ours(1, script))  # warms the page cache and the bytecode
    restarting = both(CORES, "--max-restarts=1", script, "die")
    return {
        f"{name}, 8 ranks (s)": side_by_side({**both(8, script), **python}),
        f"{name}, a rank a core (s)": side_by_side(both(CORES, script)),
        f"{name}, restart, a rank a core (s)": side_by_side(restarting, restart_seconds),
    }


def sizes() -> dict[str, object]:
    trainer = both(8, SCRIPTS["Trainer"])
    anonymous_mb = functools.partial(pss_mb, field="Pss_Anon")
    return {
        "Trainer, summed PSS, 8 ranks (MB)": side_by_side(trainer, pss_mb, rounds=1),
        "Trainer, its anonymous part (MB)": side_by_side(trainer, anonymous_mb, rounds=1),
        "Trainer, files opened, 8 ranks": side_by_side(trainer, files_opened, rounds=1),
    }


def measure() -> dict[str, object]:
    return times("Trainer") | times("Lightning") | sizes()


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
