"""What the launcher costs while a job runs, and how fast it restarts one, beside torchrun."""

import json
import re
import time

from timing import CORES, WORKLOADS, Command, both, ours, side_by_side

from support.processes import Running, succeeded  # isort: skip


def printed_number(command: Command) -> float:
    return float(succeeded(Running(command, {"OMP_NUM_THREADS": 1}).finish()).out)


def restart_seconds(command: Command) -> float:
    # Without this, torchrun's second attempt finds the first one's keys, and fails.
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
    output = Running(command, env).finish().out  # torchrun's ranks may abort at their exit
    times = {what: float(when) for what, when in re.findall(r"(died|recovered) ([\d.]+)", output)}
    return times["recovered"] - times["died"]


def seconds_to_end(command: Command) -> float:
    launch = Running(command)
    launch.process.wait()
    return time.time() - float(launch.out)


def measure() -> dict[str, object]:
    restarting = both(8, "--max-restarts=1", WORKLOADS / "dies_once.py")
    failing = {"ddplaunch": ours(8, WORKLOADS / "deaf_peers.py")}
    stepping = both(CORES, WORKLOADS / "ddp_step.py", 300)
    watched = {"ddplaunch": ours(CORES, WORKLOADS / "watch_cost.py")}
    stalling = {"ddplaunch": ours(CORES, "--stall-timeout=5", WORKLOADS / "stalls.py")}
    resuming = {f"{n} workers": ours(CORES, WORKLOADS / "resumable_cost.py", n) for n in (0, 1)}
    return {
        "restart, 8 ranks (s)": side_by_side(restarting, restart_seconds),
        "failure to exit, 8 ranks (s)": side_by_side(failing, seconds_to_end),
        "training step (s)": side_by_side(stepping, printed_number),
        "watching, share of a 10 ms step": side_by_side(watched, printed_number),
        "stall to exit, --stall-timeout 5 (s)": side_by_side(stalling, seconds_to_end),
        "resumable, share of a 10 ms step": side_by_side(resuming, printed_number),
        "should_stop (s)": printed_number(ours(CORES, WORKLOADS / "stop_cost.py")),
    }


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
