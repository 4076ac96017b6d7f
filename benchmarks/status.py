"""`ddplaunch status` with 1,000 recorded tasks, on a real Slurm."""

import json
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from timing import ROUNDS, Spread, spread

from ddplaunch.jobs.history import records
from ddplaunch.jobs.history.records import JobFolder, JobRecord, LaunchRecord

from support.cluster import Cluster  # isort: skip
from support.processes import succeeded  # isort: skip

TASKS = 1000
REPORT = "rank 3 on gpu09 raised ValueError: shard 7 is empty"


def record_ended(job_id: int, tasks: list[str], cluster: str) -> None:
    """As launches would have: running 1,000 of them takes too long. One in ten has failed."""
    folder, now = JobFolder.of(str(job_id), cluster), time.time()
    values = {task: {"lr": "1e-3", "seed": task} for task in tasks}
    logs = [(os.getcwd(), "train-%A_%a.out")]
    job = JobRecord(str(job_id), cluster, "train", now, os.getcwd(), tasks, values, logs)
    folder.write(records.SUBMITTED, job)
    for number, task in enumerate(tasks, job_id):
        launch = LaunchRecord(task, started_at=now, ended_at=now + 60)
        launch = launch if number % 10 else launch._replace(status=1, report=REPORT)
        folder.write(f"{records.LAUNCH}{task}-0-0", launch)


def cases(cluster: Cluster) -> Iterator[str]:
    """Each fills a state folder of its own, and yields its name."""
    os.environ["XDG_STATE_HOME"] = os.path.abspath("one")
    record_ended(5000, list(map(str, range(TASKS))), cluster.name)
    yield "one sweep that has ended"
    os.environ["XDG_STATE_HOME"] = os.path.abspath("many")
    for job_id in range(5000, 5000 + TASKS):
        record_ended(job_id, [""], cluster.name)
    yield "separate jobs that have ended"
    os.environ["XDG_STATE_HOME"] = os.path.abspath("queued")
    sweep = f"--sweep=seed={','.join(map(str, range(TASKS)))}"
    flags = ["--submit", "--hold", sweep, "--no-python", "true"]
    succeeded(cluster.run("head", "ddplaunch", "sbatch", *flags))
    yield "one sweep in the queue"


def seconds(cluster: Cluster) -> float:
    began = time.perf_counter()
    command = cluster.start("head", "ddplaunch", "status", "--all")
    command.process.wait()
    elapsed = time.perf_counter() - began
    assert succeeded(command.finish()).out.count("\n") == 1 + TASKS
    return elapsed


def measure() -> dict[str, dict[str, Spread]]:
    cluster, folder_before, env_before = Cluster(), Path.cwd(), dict(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        try:
            os.chdir(folder)
            cluster.up()
            times = {
                case: spread([seconds(cluster) for _ in range(ROUNDS)]) for case in cases(cluster)
            }
        finally:
            cluster.down()
            os.chdir(folder_before)
            os.environ.clear()
            os.environ.update(env_before)
    return {"status, 1,000 tasks (s)": times}


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
