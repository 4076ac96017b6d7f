"""An interrupted run ends with the weights of an uninterrupted one, in each kind of script."""

import json
import random
import re
from pathlib import Path

import pytest
from support.cluster import shell
from support.processes import SCRIPTS, Running, ddplaunch, succeeded, wait_until

pytestmark = pytest.mark.full

KINDS = ["own_loop", "with_lightning", "with_trainer"]
PERSISTENT = {"WORKERS": 2, "PERSISTENT": 1}
ONE_THREAD = {"OMP_NUM_THREADS": 1, "PYTHONWARNINGS": "ignore"}


def script(kind):
    return SCRIPTS / "resuming" / f"{kind}.py"


def outcome(log, folder="."):
    """Return the weights, and each rank's batches and validations, as they were last done."""
    kept = {}
    for ledger in Path(folder).glob("ledger-*"):
        for line in ledger.read_text().splitlines():
            what, step, value = line.split(" ", 2)
            kept[ledger.name, what, int(step)] = value
    return re.findall(r"weights (\w+)", log), kept


def uninterrupted(kind, ranks, env):
    """Return the outcome of a run in which we take no part in saving."""
    Path("whole").mkdir()
    flags = f"--nproc-per-node={ranks}", "--resume=off"
    weights, kept = outcome(
        succeeded(ddplaunch(*flags, script(kind), cwd="whole", env=env)).out, "whole"
    )
    assert (len(weights), len(kept)) == (1, ranks * (24 + 3))
    return weights, kept


def plan(interruptions):
    Path("plan.json").write_text(json.dumps(interruptions))


def assert_all_came(interruptions, log):
    assert len(list(Path().glob("interrupted-*"))) == len(interruptions), log
    assert "not exact" not in log
    assert not list(Path().rglob(".ddplaunch-resume"))


@pytest.mark.parametrize(
    ("kind", "ranks", "loading"),
    [
        *(pytest.param(kind, 1, {}, marks=pytest.mark.soak) for kind in KINDS),
        *(
            pytest.param(kind, 3, PERSISTENT, marks=[] if kind == "own_loop" else pytest.mark.soak)
            for kind in KINDS
        ),
        pytest.param("with_trainer", 2, {"STREAM": 1, "WORKERS": 1}, marks=pytest.mark.soak),
    ],
    ids=str,
)
def test_warnings_at_every_kind_of_place_repeat_nothing_and_lose_nothing(kind, ranks, loading):
    env = ONE_THREAD | loading
    # The places are the first step, mid-epoch, an epoch's last step and the last validation.
    places = [("step", 1), ("step", 3), ("validation", 4), ("step", 6), ("step", 8), ("step", 11)]
    plan(interruptions := [[*each, "warn"] for each in (*places, ("validation", 12))])
    flags = f"--nproc-per-node={ranks}", "--max-restarts=9", "--requeue-on=time-limit"
    launch = Running(["ddplaunch", *flags, script(kind)], env=env)
    launch.wait_for("resuming after step", 4)  # All starts outlast one deadline on a busy machine.
    result = succeeded(launch.finish())
    assert outcome(result.out) == uninterrupted(kind, ranks, env), result.err
    assert_all_came(interruptions, result.err)
    assert result.err.count("resuming after step") >= 6
    assert len(Path("ledger-0").read_text().splitlines()) == 24 + 3


@pytest.mark.parametrize("kind", KINDS)
def test_warning_preemption_kill_and_lost_node_on_two_nodes(kind, site):
    dice, env = random.Random(kind), ONE_THREAD | {"WORKERS": 2}
    interruptions = [
        ["step", dice.choice([1, 2]), "USR1"],
        ["validation", 4, "preempt"],
        ["step", 7, "lose"],
        ["step", 8, "warn"],
        ["save", 8, "kill"],
        ["step", dice.choice([10, 11]), "kill"],
    ]
    plan(interruptions)
    flags = "--max-restarts=2", "--save-every=0.5", "--spare-nodes=1", "--node-timeout=4"
    body = shell("exec", "ddplaunch", *flags, script(kind))
    job = site.submit("-N3 -x gpu11 -p low --requeue", body, ".", env)
    for number, (_, _, how) in enumerate(interruptions[:3]):
        wait_until(Path(f"interrupted-{number}").exists, lambda: job.log)
        if how == "USR1":
            site.slurm("scancel", "--batch", "--signal=USR1", job.id)
        elif how == "preempt":
            site.submit("-w gpu08 --exclusive", "true", ".")
        else:
            site.crash("gpu09")
    log = succeeded(job.finish()).out
    assert outcome(log) == uninterrupted(kind, 2, env), log
    assert_all_came(interruptions, log)
    assert ("gpu10 takes over" in log, job.field("Restarts")) == (True, "2")
