"""Time commands side by side. Rounds are interleaved, so that drift falls on all alike."""

import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.processes import Running, succeeded

WORKLOADS = Path(__file__).parent / "workloads"
CORES = len(os.sched_getaffinity(0))
ROUNDS = int(os.environ.get("ROUNDS", 5))

Command = Sequence[object]
Spread = dict[str, float]


def ours(ranks: int, *words: object) -> Command:
    return ["ddplaunch", f"--nproc-per-node={ranks}", *words]


def torchrun(ranks: int, *words: object) -> Command:
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return ["torchrun", *flags, *words]


def both(ranks: int, *words: object) -> dict[str, Command]:
    return {"ddplaunch": ours(ranks, *words), "torchrun": torchrun(ranks, *words)}


def seconds(command: Command) -> float:
    began = time.perf_counter()
    launch = Running(command)
    launch.process.wait()  # with a timeout, it would poll
    elapsed = time.perf_counter() - began
    succeeded(launch.finish())
    return elapsed


def seconds_to_step_and_exit(command: Command) -> tuple[float, float]:
    """Time a launch until its last rank has made the first step, and until it has ended."""
    began = time.time()
    launch = Running(command)
    launch.process.wait()
    ended = time.time()
    result = launch.finish()
    if "SIGABRT" not in result.err:  # Under Gloo, a rank of torchrun sometimes aborts at its exit.
        succeeded(result)
    return max(map(float, re.findall(r"stepped ([\d.]+)", result.out))) - began, ended - began


def start_times(name: str, commands: Mapping[str, Command]) -> dict[str, object]:
    rounds = [{n: seconds_to_step_and_exit(c) for n, c in commands.items()} for _ in range(ROUNDS)]
    return {
        f"{name}, to the {end} (s)": {
            n: spread([each[n][index] for each in rounds]) for n in commands
        }
        for index, end in enumerate(("first step", "exit"))
    }


def plain_python(script: Path) -> dict[str, Command]:
    """Run a script for torchrun as one process, with no launcher."""
    variables = ["RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=29500"]
    return {"python": ["env", *variables, "python", script]}


def spread(samples: Sequence[float]) -> Spread:
    return {"median": statistics.median(samples), "low": min(samples), "high": max(samples)}


def side_by_side(
    commands: Mapping[str, Command],
    measure: Callable[[Command], float] = seconds,
    rounds: int = ROUNDS,
) -> dict[str, Spread]:
    samples = [
        {name: measure(command) for name, command in commands.items()} for _ in range(rounds)
    ]
    return {name: spread([sample[name] for sample in samples]) for name in commands}
