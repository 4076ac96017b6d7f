"""Run in one rank the function that was given to spawn() or submit()."""

import os
import sys
from pathlib import Path

import torch  # noqa: F401 (a rank that was not forked starts its group on this import)

from ddplaunch import schedulers
from ddplaunch.base import calls
from ddplaunch.rank.saves import ownership


def main() -> None:
    ownership.this_run()  # It tells a sweep's tasks apart by arguments, which the function lacks.
    folder, is_swept, sys.argv[1:] = Path(sys.argv[1]), len(sys.argv) > 2, []
    task = schedulers.current().array_task() if is_swept else ""
    calls.carry_out(folder, task, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


if __name__ == "__main__":
    main()
