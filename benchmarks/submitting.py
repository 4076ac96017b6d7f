"""What a snapshot adds to a submission, and how the commands grow with their input."""

import contextlib
import json
import os
import tempfile
import time
from pathlib import Path

from timing import Command, side_by_side

from support.cluster import Cluster  # isort: skip
from support.history import History, commit_all  # isort: skip
from support.processes import write  # isort: skip

FILES = 5000


def on(cluster: Cluster) -> dict[str, object]:
    def seconds(words: Command) -> float:
        began = time.perf_counter()
        command = cluster.start("head", "ddplaunch", *words)
        assert command.process.wait() == 0, command.err
        return time.perf_counter() - began

    for number in range(FILES):
        write(f"project/part{number // 50}/file{number}.py", f"NUMBER = {number}\n" * 200)
    os.chdir(write("project/train.py", "").parent)
    commit_all()
    submit = ["sbatch", "--submit", "--hold"]
    seconds([*submit, "train.py"])  # Later snapshots share this one's files.
    submissions = {
        "snapshot": [*submit, "train.py"],
        "none": [*submit, "--no-snapshot", "train.py"],
    }
    sweeps = {
        f"{count} tasks": ["sbatch", f"--sweep=n={','.join(map(str, range(count)))}", "train.py"]
        for count in (1000, 10_000)
    }
    logs = {}
    for megabytes in (20, 200):
        job = History(cluster).submit("--hold", "--no-snapshot", "--array=0-1", "train.py")
        Path(f"train-{job}_0.out").write_bytes(b"x" * (megabytes << 20))
        logs[f"{megabytes} MB"] = ["logs", job]
    return {
        f"submitting from {FILES} files (s)": side_by_side(submissions, seconds),
        "printing a sweep's job file (s)": side_by_side(sweeps, seconds),
        "logs of one long line (s)": side_by_side(logs, seconds),
    }


def measure() -> dict[str, object]:
    cluster = Cluster()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["XDG_STATE_HOME"] = folder
        try:
            cluster.up()
            return on(cluster)
        finally:
            cluster.down()


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
