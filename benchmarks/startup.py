"""Start-up time, memory and files opened on one node, beside torchrun and plain python."""

import json
import re
import subprocess
import tempfile
import time
from pathlib import Path

from timing import (
    CORES,
    ROUNDS,
    WORKLOADS,
    Command,
    both,
    ours,
    plain_python,
    seconds,
    side_by_side,
    spread,
    start_times,
    torchrun,
)

from support.processes import Running, marked, succeeded  # isort: skip

ALL_REDUCE, DDP_STEP = WORKLOADS / "all_reduce.py", WORKLOADS / "ddp_step.py"
HUNG_S = 15


def pss_mb(command: Command) -> float:
    launch = Running([*command, "hold"])
    launch.wait_for("holding", 8)
    texts = [Path(f"/proc/{each.pid}/smaps_rollup").read_text() for each in marked(launch.mark)]
    launch.kill()
    return sum(int(kb) for kb in re.findall(r"\nPss: +(\d+)", "".join(texts))) / 1024


def files_opened(command: Command) -> float:
    with tempfile.NamedTemporaryFile("r") as trace:
        strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=openat", "-o", trace.name]
        result = Running([*strace, *command]).finish()
        if command[0] != "torchrun" or "SIGABRT" not in result.err:  # its ranks may, at their exit
            succeeded(result)
        return sum("openat(" in line and '"/proc' not in line for line in trace)


def forking_torchrun() -> dict[str, object]:
    """torchrun's fastest setting, which sometimes never ends."""
    times, runs = [], 2 * ROUNDS
    for _ in range(runs):
        began = time.perf_counter()
        launch = Running(torchrun(8, "--run-path", "--start-method=fork", ALL_REDUCE))
        try:
            if launch.process.wait(HUNG_S) == 0:
                times.append(time.perf_counter() - began)
        except subprocess.TimeoutExpired:
            launch.kill()
    return {"runs": runs, "hung or failed": runs - len(times), "seconds": times and spread(times)}


def measure() -> dict[str, object]:
    seconds(ours(1, DDP_STEP))  # warms the page cache and the bytecode
    many = {"ddplaunch, 32 ranks": ours(32, ALL_REDUCE)}
    commands = {
        "python": ["python", "-c", "pass"],
        "--help": ["ddplaunch", "--help"],
        "sbatch": ["ddplaunch", "sbatch", "--nodes=1", "--gpus-per-node=4", ALL_REDUCE],
    }
    return {
        **start_times("all-reduce, 8 ranks", both(8, ALL_REDUCE) | plain_python(ALL_REDUCE) | many),
        **start_times("DDP step, 8 ranks", both(8, DDP_STEP) | plain_python(DDP_STEP)),
        **start_times("all-reduce, a rank a core", both(CORES, ALL_REDUCE)),
        "summed PSS, 8 ranks (MB)": side_by_side(both(8, ALL_REDUCE), pss_mb, rounds=2),
        "files opened, 8 ranks": side_by_side(both(8, ALL_REDUCE), files_opened, rounds=1),
        "commands (s)": side_by_side(commands, rounds=8 * ROUNDS),
        "torchrun with fork": forking_torchrun(),
    }


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
