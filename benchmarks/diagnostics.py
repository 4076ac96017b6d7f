"""What --verify costs a training, and what the sampling of usage costs a node."""

import json
import time

import psutil
from timing import CORES, WORKLOADS, Command, ours, side_by_side

from support.processes import Running, succeeded  # isort: skip

SETTLE_S, IDLE_S = 30, 90


def printed(command: Command) -> list[float]:
    return list(
        map(float, succeeded(Running(command, {"OMP_NUM_THREADS": 1}).finish()).out.split())
    )


def idle_share_of_core() -> float:
    """Of the agent, which does the sampling, with the preloader and the store."""
    launch = Running(ours(8, WORKLOADS / "all_reduce.py", "hold"))
    launch.wait_for("holding", 8)
    agent = psutil.Process(launch.process.pid)
    (preloader,) = agent.children()
    helpers = [agent, preloader, min(preloader.children(), key=lambda child: child.pid)]
    time.sleep(SETTLE_S)
    before = sum(sum(helper.cpu_times()[:2]) for helper in helpers)
    time.sleep(IDLE_S)
    used_s = sum(sum(helper.cpu_times()[:2]) for helper in helpers) - before
    launch.kill()
    return used_s / IDLE_S


def measure() -> dict[str, object]:
    script = WORKLOADS / "verify_cost.py"
    steps = {"--verify": ours(CORES, "--verify", script, 1000), "plain": ours(CORES, script, 1000)}
    return {
        "a step, mean of 1,000 (s)": side_by_side(steps, lambda command: printed(command)[0]),
        "growth under --verify from step 500 to 8,000 (kB)": printed(
            ours(CORES, "--verify", script, 8000)
        )[1],
        "idle share of a core, 8 ranks": idle_share_of_core(),
    }


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
