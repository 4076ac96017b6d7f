"""64 small tasks under --pack, beside a pool of processes, a job array and submitit."""

import contextlib
import json
import os
import tempfile
import time
from pathlib import Path

from timing import CORES, ROUNDS, WORKLOADS, Command, ours, side_by_side

from support.cluster import Cluster  # isort: skip
from support.processes import Running  # isort: skip

TASKS, SCRIPT = 64, WORKLOADS / "one_task.py"
ONE_THREAD = {"OMP_NUM_THREADS": 1}
SUBMITIT = f"""
import submitit, one_task
executor = submitit.SlurmExecutor("submitit")
executor.update_parameters(array_parallelism={CORES}, time=10)
[job.result() for job in executor.map_array(one_task.train, range({TASKS}))]
"""


def sweep(count: int) -> str:
    return f"--sweep=n={','.join(map(str, range(count)))}"


def timed(launch: Running, began: float) -> float:
    assert launch.process.wait() == 0, launch.err
    return time.perf_counter() - began


def here(command: Command) -> float:
    began = time.perf_counter()
    return timed(Running(command, ONE_THREAD), began)


def on_slurm(cluster: Cluster) -> dict[str, object]:
    def seconds(command: Command) -> float:
        began, env = time.perf_counter(), {"PYTHONPATH": WORKLOADS, **ONE_THREAD}
        return timed(cluster.start("head", *command, env=env), began)

    sbatch = ["ddplaunch", "sbatch", "--follow", "--no-snapshot", sweep(TASKS)]
    array = ["sbatch", "--wait", f"--array=0-{TASKS - 1}%{CORES}", f"--wrap=python {SCRIPT}"]
    commands = {
        "--pack": [*sbatch, f"--ntasks-per-node={CORES}", "--pack=1", SCRIPT],
        "job array": array,
        "submitit": ["python", "-c", SUBMITIT],
    }
    return {f"{TASKS} tasks on Slurm (s)": side_by_side(commands, seconds, rounds=1)}


def measure() -> dict[str, object]:
    pool = ["sh", "-c", f"seq {TASKS} | xargs -n1 -P{CORES} python {SCRIPT}"]
    commands = {"--pack": ours(CORES, "--pack=1", sweep(TASKS), SCRIPT), "pool": pool}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["XDG_STATE_HOME"] = folder
        found: dict[str, object] = {
            f"{TASKS} tasks (s)": side_by_side(commands, here, min(ROUNDS, 2))
        }
        # These tasks leave at once, so that only our own cost is left.
        Path("empty.py").write_text("import os, torch\nos._exit(0)")
        found["our cost for each task (s)"] = {
            count: here(ours(CORES, "--pack=1", "--init=never", sweep(count), "empty.py"))
            * CORES
            / count
            for count in (1000, 10_000)
        }
        cluster = Cluster()
        try:
            cluster.up()
            return found | on_slurm(cluster)
        finally:
            cluster.down()


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
