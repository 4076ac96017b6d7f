"""Jobs in a row, each ended at a random moment. SOAK_JOBS=200 is the full soak."""

import contextlib
import os
import random
import signal
import time

import psutil
import pytest
from support.processes import succeeded, wait_until, write

JOBS = int(os.environ.get("SOAK_JOBS", 8))
RANKS = 2
SCRIPT = """
    import itertools, sys, torch, torch.distributed as dist
    for _ in range(3) if "brief" in sys.argv else itertools.count():
        dist.all_reduce(torch.zeros(100))
"""
# The victim, the signal, and the status with which each surviving agent must exit.
ENDINGS = [
    (None, None, 0),
    ("rank", signal.SIGKILL, 137),
    ("rank", signal.SIGSEGV, 139),
    ("store", signal.SIGKILL, 1),
    ("preloader", signal.SIGKILL, 1),
    ("agent", signal.SIGKILL, 1),
    ("agent", signal.SIGTERM, 143),
    ("agent", signal.SIGINT, 130),
]


def is_preloader(process):
    with contextlib.suppress(psutil.Error):
        return "preload" in process.cmdline()


def find(victim, launch, is_lead, dice):
    agent = psutil.Process(launch.process.pid)
    preloader = wait_until(lambda: next(filter(is_preloader, agent.children()), None), "its start")
    if victim in ("agent", "preloader"):
        return agent if victim == "agent" else preloader
    wait_until(lambda: len(preloader.children()) == RANKS + is_lead, "the ranks")
    children = sorted(preloader.children(), key=lambda child: child.pid)
    return children[0] if victim == "store" else dice.choice(children[is_lead:])


@pytest.mark.timeout(60 * JOBS)
def test_jobs_ended_at_random_moments_leave_the_right_status_and_nothing_else(hosts, tmp_path):
    script, scratch = write("t.py", SCRIPT), tmp_path / "scratch"
    scratch.mkdir()
    how = {"cwd": scratch, "env": {"TMPDIR": scratch, "HOME": scratch}}
    for job in range(JOBS):
        dice = random.Random(job)
        victim, number, status = ENDINGS[job % len(ENDINGS)]
        nodes = dice.choice([["gpu08"], ["gpu08", "gpu09"]])
        flags = [f"--nproc-per-node={RANKS}", f"--nnodes={len(nodes)}", "--rdzv-endpoint=gpu08"]
        command = ["ddplaunch", *flags, script, "endless" if victim else "brief"]
        launches = [hosts.start(node, *command, **how) for node in nodes]
        node = 0 if victim == "store" else dice.randrange(len(nodes))
        statuses = [status] * len(nodes)
        if victim:
            if len(nodes) > 1:  # a node that dies before it has joined is only missing
                launches[0].wait_for("ranks on 2 nodes")
            process = find(victim, launches[node], node == 0, dice)
            time.sleep(dice.random() ** 2 * 2)  # the moment itself, most often in the start-up
            process.send_signal(number)
            if (victim, number) == ("agent", signal.SIGKILL):
                statuses[node] = -number
        results = [launch.finish() for launch in launches]
        story = f"job {job}, {victim} on node {node}, {number!r}: {results}"
        assert [result.status for result in results] == statuses, story
        assert not any("Traceback" in result.err for result in results), story
        assert not list(scratch.iterdir()), story
        for host in nodes:
            assert not succeeded(hosts.run(host, "ss", "-Htln")).out, story
