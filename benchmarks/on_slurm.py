"""Four Slurm nodes with four ranks each, beside `srun torchrun` and submitit's helper."""

import json
import re
import tempfile

from timing import ROUNDS, WORKLOADS, Command, side_by_side

from support.cluster import Cluster, shell  # isort: skip
from support.processes import succeeded  # isort: skip

SCRIPT = WORKLOADS / "all_reduce.py"
TORCHRUN = ["torchrun", "--nnodes=4", "--nproc-per-node=4", "--rdzv-backend=c10d"]
COMMANDS: dict[str, Command] = {
    "ddplaunch": ["ddplaunch", SCRIPT],
    "torchrun": ["srun", "-n4", "--ntasks-per-node=1", *TORCHRUN, "--rdzv-endpoint=gpu08", SCRIPT],
    "submitit": [
        "env",
        "SUBMITIT_EXECUTOR=slurm",
        "srun",
        "python",
        WORKLOADS / "with_submitit.py",
    ],
}


def measure() -> dict[str, object]:
    cluster = Cluster()

    def seconds_in_job(command: Command) -> float:
        body = f"TIMEFORMAT='took %R'; time {shell(*command)}"
        job = cluster.submit("-N4 --ntasks-per-node=4", body, folder, {"OMP_NUM_THREADS": 1})
        return float(re.findall(r"took (\S+)", succeeded(job.finish()).out)[-1])

    with tempfile.TemporaryDirectory() as folder:
        try:
            cluster.up()
            times = side_by_side(COMMANDS, seconds_in_job, min(3, ROUNDS))
        finally:
            cluster.down()
    return {"4 Slurm nodes, 16 ranks (s)": times}


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
