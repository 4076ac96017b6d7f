"""Jobs that are ended, restarted or requeued at random moments."""

import contextlib
import json
import random
import re
import signal
import time
from pathlib import Path

import psutil
import pytest
from support.processes import succeeded, wait_until, write

pytestmark = pytest.mark.soak

LONG_TIMEOUT = pytest.mark.timeout(12_000)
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
        return "ddplaunch.rank.start" in process.cmdline()


def find(victim, launch, is_lead, dice):
    agent = psutil.Process(launch.process.pid)
    preloader = wait_until(lambda: next(filter(is_preloader, agent.children()), None), "its start")
    if victim in ("agent", "preloader"):
        return agent if victim == "agent" else preloader
    wait_until(lambda: len(preloader.children()) == RANKS + is_lead, "the ranks")
    children = sorted(preloader.children(), key=lambda child: child.pid)
    return children[0] if victim == "store" else dice.choice(children[is_lead:])


@pytest.mark.parametrize("jobs", [8, pytest.param(200, marks=LONG_TIMEOUT)])
def test_jobs_ended_at_random_moments_leave_the_right_status_and_nothing_else(
    hosts, tmp_path, jobs
):
    script, scratch = write("t.py", SCRIPT), tmp_path / "scratch"
    scratch.mkdir()
    how = {"cwd": scratch, "env": {"TMPDIR": scratch, "HOME": scratch}}
    for job in range(jobs):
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
        left = sorted(str(path.relative_to(scratch)) for path in scratch.rglob("*"))
        assert left == [".config", ".config/ddplaunch", ".config/ddplaunch/key"], story
        for host in nodes:
            assert not succeeded(hosts.run(host, "ss", "-Htln")).out, story


TRAINING = """
    import os, time, torch, torch.distributed as dist, ddplaunch

    ctx = ddplaunch.init()
    state = ddplaunch.load_checkpoint("ck") or {"step": 0, "total": torch.zeros(1)}
    life = os.environ.get("SLURM_RESTART_COUNT", 0), ctx.restart_count
    print("rank", ctx.rank, os.getpid(), "of", *life, "in run", os.environ["DDPLAUNCH_RUN_ID"])
    until = None
    while until is None or state["step"] < until:
        state["step"] += 1
        part = torch.tensor([float(state["step"] * (ctx.rank + 1))])
        dist.all_reduce(part)
        state["total"] += part
        time.sleep(0.05)
        stops = ctx.should_stop()
        if stops or state["step"] % 10 == 0:
            ddplaunch.save_checkpoint(state, "ck")
        if stops:
            ctx.requeue()
        enough = torch.tensor(float(os.path.exists("enough")))
        dist.all_reduce(enough)
        until = until or (state["step"] + 60 if enough else None)  # past any timer of a restart
    print("finished", state["step"], int(state["total"]))
"""
DISTURBANCES = ["kill a rank", "warn", "crash a rank", "kill a preloader", "term", "requeue"]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=LONG_TIMEOUT) for n in range(1, 25))])
def test_restarts_signals_and_requeues_on_two_slurm_nodes_lose_and_repeat_no_step(cluster, seed):
    dice, script = random.Random(seed), write("t.py", TRAINING)
    body = f"exec ddplaunch --max-restarts=6 --log-dir=logs {script}"
    job = cluster.submit("-N2 --ntasks-per-node=2", body, ".")
    requeues = restarts = 0
    for disturbance in dice.sample(DISTURBANCES, len(DISTURBANCES)):
        life = f" of {requeues} {restarts} in run"
        job.wait_for(life, 4)
        rank = psutil.Process(int(dice.choice(re.findall(rf"(\d+){life}", job.log))))
        time.sleep(dice.random() * 3)  # the moment itself
        if disturbance in ("warn", "term", "requeue"):
            name = "USR1" if disturbance == "warn" else "TERM"
            signalling = ["scancel", *dice.choice([["-b"], []]), "-s", name]
            command = ["scontrol", "requeue"] if disturbance == "requeue" else signalling
            cluster.slurm(*command, job.id)
            requeues, restarts = requeues + 1, 0
        else:
            victim = rank.parent() if disturbance == "kill a preloader" else rank
            victim.send_signal(signal.SIGSEGV if disturbance == "crash a rank" else signal.SIGKILL)
            restarts += 1
    job.wait_for(f" of {requeues} {restarts} in run", 4)
    write("enough", "")
    log = succeeded(job.finish()).out
    ((steps, total),) = {tuple(map(int, each)) for each in re.findall(r"finished (\d+) (\d+)", log)}
    assert (total, log.count("finished ")) == (10 * sum(range(steps + 1)), 4), log
    assert (job.field("Restarts"), len(set(re.findall(r"in run (\S+)", log)))) == ("3", 1)
    report = json.loads(Path("logs/report.json").read_text())
    lives = [*report["earlier"], report]
    assert [len(lives), sum(len(each["attempts"]) - 1 for each in lives)] == [4, 3], log
