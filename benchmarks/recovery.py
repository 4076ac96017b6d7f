"""Three hosts, of which two must train, beside torchrun and ft_launcher. Each notices in 5 s."""

import contextlib
import itertools
import json
import os
import random
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from timing import ROUNDS, WORKLOADS, spread

from support.network import Network  # isort: skip
from support.processes import ROOT, Running, wait_until  # isort: skip

LIMIT_S, FAULT_EVERY_S, REBOOT_S, GIVE_UP_S = 5, 60, 25, 120
MINUTES = int(os.environ.get("MINUTES", 3))
HOSTS = ["gpu08", "gpu09", "gpu10"]
NVRX = ROOT / "build" / "nvrx"  # filled by scripts/benchmark
SCRIPT = WORKLOADS / "survivor.py"
ALL = ["--rdzv-endpoint=gpu08:29400", "--rdzv-id=run", "--nproc-per-node=1", "--max-restarts=99"]
PEERS = [*ALL, "--nnodes=2:3", "--rdzv-backend=c10d", "--monitor-interval=0.1"]
LAUNCHERS = {
    "ddplaunch": [
        *("ddplaunch", *ALL, "--nnodes=3", "--spare-nodes=1"),
        *(f"--node-timeout={LIMIT_S}", f"--stall-timeout={LIMIT_S}", SCRIPT),
    ],
    "torchrun": [
        # Without the variable, its restarts find the last attempt's keys, and fail.
        *("env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", "torchrun", *PEERS),
        f"--rdzv-conf=keep_alive_interval=1,keep_alive_max_attempt={LIMIT_S},last_call_timeout=1",
        *(SCRIPT, "--collective-limit"),
    ],
    "ft_launcher": [
        *("env", f"PYTHONPATH={NVRX}", "python", "-m"),
        *("nvidia_resiliency_ext.fault_tolerance.launcher", *PEERS),
        *(f"--ft-rank-heartbeat-timeout={LIMIT_S}", "--ft-workload-check-interval=0.1"),
        *("--ft-initial-rank-heartbeat-timeout=300", "--ft-max-no-progress-cycles=0"),
        *("--ft-enable-nic-healthcheck=false", "--ft-gpu-memory-reclaim-timeout=0"),
        *(SCRIPT, "--heartbeats"),
    ],
}


class Step(NamedTuple):
    at: float
    number: int
    start: str  # differs between attempts
    hosts: list[str]


class Run:
    def __init__(self, name: str, network: Network, folder: Path) -> None:
        self._command, self._network, self._folder = LAUNCHERS[name], network, folder
        self._agents = {host: self._start(host) for host in HOSTS}
        # Its start-up is over once an attempt has lasted, and the spare has had that time too.
        wait_until(
            lambda: len(steps := self.steps()) > 100 and steps[-100].start == steps[-1].start,
            lambda: self._agents["gpu08"].err[-3000:],
        )

    def _start(self, host: str) -> Running:
        env = {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "eth0", "XDG_STATE_HOME": self._folder}
        return self._network.start(host, *self._command, env=env, cwd=self._folder)

    def steps(self) -> list[Step]:
        log = self._folder / "steps"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [Step(*json.loads(line)) for line in lines]

    def inject(self, fault: str, dice: random.Random) -> str:
        host = dice.choice([each for each in self.steps()[-1].hosts if each != "gpu08"])
        if fault == "loss":
            self._network.crash(host)
        else:
            (self._folder / f"{fault}-on-{host}").touch()
        return host

    def reboot(self, host: str) -> None:
        self._network.heal(host)
        self._agents[host] = self._start(host)


@contextlib.contextmanager
def started(name: str) -> Iterator[Run]:
    network = Network(f"b{uuid.uuid4().hex[:8]}", HOSTS)
    with tempfile.TemporaryDirectory() as folder:
        try:
            network.up()
            yield Run(name, network, Path(folder))
        finally:
            network.down()


def seconds_beyond_limit(name: str, seed: int) -> float:
    """From a node's death to the next step. Infinite if there is none."""
    with started(name) as run:
        dice, before = random.Random(seed), run.steps()[-1].start
        time.sleep(dice.random())  # so as not to keep time with any heartbeat
        died_at = time.time()
        run.inject("loss", dice)
        while time.time() < died_at + GIVE_UP_S:
            time.sleep(0.5)
            if after := [s for s in run.steps() if s.at > died_at and s.start != before]:
                return after[0].at - died_at - LIMIT_S
    return float("inf")


def share_of_training(name: str) -> float:
    """Steps that were kept, times an undisturbed step's length, over the time that passed."""
    dice = random.Random(0)
    faults = itertools.cycle(dice.sample(["crash", "hang", "loss"], 3))
    with started(name) as run:
        calm, began = run.steps()[-100:], time.time()
        step_s = statistics.mean(b.at - a.at for a, b in itertools.pairwise(calm))
        for minute, fault in zip(range(MINUTES), faults, strict=False):
            time.sleep(dice.uniform(0, 10))
            host = run.inject(fault, dice)
            if fault == "loss":
                time.sleep(REBOOT_S)
                run.reboot(host)
            time.sleep(max(0, began + (minute + 1) * FAULT_EVERY_S - time.time()))
        return (run.steps()[-1].number - calm[-1].number) * step_s / (time.time() - began)


def measure(names: tuple[str, ...] = ()) -> dict[str, object]:
    names = names or tuple(name for name in LAUNCHERS if name != "ft_launcher" or NVRX.is_dir())
    rounds = [{n: seconds_beyond_limit(n, seed) for n in names} for seed in range(min(3, ROUNDS))]
    return {
        "node's death to the next step, beyond the limit (s)": {
            name: spread([each[name] for each in rounds]) for name in names
        },
        "share of time spent training": {n: share_of_training(n) for n in names if MINUTES},
    }


if __name__ == "__main__":
    print(json.dumps(measure(tuple(sys.argv[1:])), indent=2))
