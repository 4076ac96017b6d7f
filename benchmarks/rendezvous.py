"""What the rendezvous costs: how it grows with the nodes, and what the network test adds.

    scripts/isolated .venv/bin/python benchmarks/rendezvous.py

Needs root and the test cluster. Each figure is a median, and the sides of a ratio take turns.
"""

import contextlib
import json
import re
import sys
import tempfile
import time
import uuid
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.cluster import Cluster, shell
from support.meetings import SPARE_SLURM, TELL, simulated_meeting_s, told
from support.network import Network
from support.processes import succeeded
from support.ranks import WHERE

_TIMED_AGENT = """
import sys, time
from ddplaunch.cli.main import main
from ddplaunch.comms.rendezvous.server import Server

async def timed(lead, members, choose=Server._choose_network):
    started = time.perf_counter()
    choice = await choose(lead, members)
    print("network test", time.perf_counter() - started, flush=True)
    return choice

Server._choose_network = timed
sys.exit(main())
"""


@contextlib.contextmanager
def _running(network):
    try:
        network.up()
        yield network
    finally:
        network.down()


def _hosts(count):
    return _running(Network(f"b{uuid.uuid4().hex[:8]}", [f"n{n}" for n in range(count)]))


def growth(repeats):
    with _hosts(1) as hosts:
        runs = [[simulated_meeting_s(hosts, size) for size in (128, 1024)] for _ in range(repeats)]
    small, large = map(median, zip(*runs, strict=True))
    return {"simulated_128_s": small, "simulated_1024_s": large, "ratio_1024_to_128": large / small}


def real_agents(count):
    """The time is mostly that of starting 3 processes for each host, on this machine's cores."""
    with _hosts(count) as hosts:
        started = time.perf_counter()
        command = ["ddplaunch", "--nnodes", count, "--rdzv-endpoint", "n0", *TELL]
        agents = [hosts.start(host, *command) for host in hosts.nodes]
        met = len(set(told(*(agent.wait() for agent in agents))["host"]))
        return {"real_agents_met": met, "real_agents_s": time.perf_counter() - started}


def _step(cluster, folder, *command):
    """The seconds and the log of one step on two nodes, without Slurm's scheduling."""
    body = f"TIMEFORMAT='step %R'; time srun {shell(*command)}"
    log = succeeded(cluster.submit("-N2", body, folder, {"HOME": folder}).finish()).out
    return float(re.search(r"(?m)^step (\S+)", log)[1]), log


def healthy_test(cluster, folder, repeats):
    """An upper bound, since the test runs while the nodes are importing torch."""
    runs = []
    for _ in range(repeats):
        launch_s, log = _step(cluster, folder, "python", "-c", _TIMED_AGENT, WHERE)
        runs.append((launch_s, float(re.search(r"network test (\S+)", log)[1])))
    launch_s, test_s = map(median, zip(*runs, strict=True))
    share = test_s / (launch_s - test_s)
    return {"launch_s": launch_s, "network_test_s": test_s, "network_test_share": share}


def dead_network(cluster, folder, repeats):
    """With ranks that import no torch, which would hide the wait. Names resolve to eth0."""
    times = {None: [], "ib0": [], "eth0": []}
    for _ in range(repeats):
        for dead, seen in times.items():
            rules = [*SPARE_SLURM, f"iifname {dead} meta l4proto tcp drop"] if dead else []
            for node in cluster.nodes:
                cluster.filter(node, *rules)
            seen.append(_step(cluster, folder, "ddplaunch", *TELL)[0])
    healthy_s = median(times.pop(None))
    return {f"dead_{name}_adds_s": median(seen) - healthy_s for name, seen in times.items()}


def measure(repeats=5):
    figures = growth(repeats) | real_agents(64)
    with _running(Cluster()) as cluster, tempfile.TemporaryDirectory() as folder:
        figures |= healthy_test(cluster, folder, repeats)
        return figures | dead_network(cluster, folder, repeats)


if __name__ == "__main__":
    print(json.dumps({name: round(value, 4) for name, value in measure().items()}, indent=2))
