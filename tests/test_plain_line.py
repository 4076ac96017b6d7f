"""A job file with no `exec`, and with lines after the launch, as a user under cgroups."""

import re
from pathlib import Path

import pytest
from support.cluster import Job
from support.history import History
from support.processes import UNTIL_GO, succeeded, wait_until, write

pytestmark = pytest.mark.full

TRAIN = """
    import os, time, ddplaunch
    ctx = ddplaunch.init()
    print("training")
    while "SLURM_RESTART_COUNT" not in os.environ:
        if ctx.should_stop():
            print("saved")
            ctx.requeue()
        time.sleep(0.1)
"""
AFTER = 'echo "after $? in start ${SLURM_RESTART_COUNT:-0}"'


def shorten(cluster, job):
    """Slurm takes no time limit of under a minute, so the job's end is moved before it launches."""
    wait_until(lambda: job.field("JobState") == "RUNNING", "its start")
    cluster.slurm("scontrol", "update", f"JobId={job.id}", "EndTime=now+110")


def assert_resumed_once(job):
    log = succeeded(job.finish()).out
    assert re.findall(r"(?m)^(?:saved|after.*)$", log) == ["saved", "after 0 in start 1"], log
    assert (job.field("Restarts"), "warning" in log, "cancelled" in log) == ("1", False, False), log


def test_time_limit_is_survived_with_any_form_of_signal_and_the_next_line_runs_at_the_end(
    accounted,
):
    write("train.py", TRAIN)
    forms = [
        ("--signal=B:USR1@10", "ddplaunch train.py"),
        ("--signal=B:TERM@10", "trap 'echo bye' EXIT; srun ddplaunch train.py"),
        ("--signal=B:USR1@70", "trap : USR1 TERM; ddplaunch train.py"),
        (
            "--signal=USR1@70",
            "bash -c 'ddplaunch train.py; status=$?; [ $SLURM_RESTART_COUNT ] || echo after'",
        ),
    ]
    jobs = [
        accounted.submit(f"-t 10 {flag}", f"{UNTIL_GO}\n{line}\n{AFTER}", ".")
        for flag, line in forms
    ]
    history = History(accounted)
    typed = history.by_hand(
        f"{UNTIL_GO}\nddplaunch train.py\n{AFTER}",
        "-t10",
        "--signal=B:USR2@10",
        "-otyped",
        "--open-mode=append",
        "job.sh",
    )
    line = history.submit(
        "-t10",
        f"--setup={UNTIL_GO}",
        "--on-success",
        AFTER,
        "--output=line",
        "--signal=USR1@70",
        "train.py",
    )
    jobs += [Job(accounted, typed, "typed"), Job(accounted, line, "line")]
    for job in jobs:
        shorten(accounted, job)
    write("go", "")
    for job in jobs:
        assert_resumed_once(job)
    assert jobs[1].log.count("bye") == 2


def test_job_with_no_signal_is_warned_by_our_clock_but_only_if_it_listens(cluster):
    write("train.py", TRAIN)
    deaf = "import signal, time; signal.signal(signal.SIGUSR1, print); time.sleep(15)"
    job = cluster.submit("-t 10", f"{UNTIL_GO}\nddplaunch train.py\n{AFTER}", ".")
    other = cluster.submit("-t 10", f"{UNTIL_GO}\nddplaunch --quiet {write('deaf.py', deaf)}", ".")
    shorten(cluster, job)
    wait_until(lambda: other.field("JobState") == "RUNNING", "its start")
    cluster.slurm("scontrol", "update", f"JobId={other.id}", "EndTime=now+40")
    write("go", "")
    assert_resumed_once(job)
    assert other.finish()[:2] == (0, "")


def test_line_for_success_does_not_run_after_a_failure(cluster):
    result = History(cluster).run(
        "sbatch", "--follow", "--on-success=touch ran", "--no-python", "false"
    )
    assert (result.status, Path("ran").exists()) == (1, False)


def test_warning_that_kills_the_shell_is_no_cancel(cluster):
    job = cluster.submit("-N1", f"ddplaunch {write('train.py', TRAIN)}\n{AFTER}", ".")
    job.wait_for("training")
    cluster.slurm("scancel", "--batch", "--signal=USR1", job.id)
    job.wait_for("after 0 in start 1")
    assert ("has killed the batch shell" in job.log, "was cancelled" in job.log) == (True, False)


@pytest.mark.parametrize(("mode", "restarts"), [("requeue", "1"), ("cancel", "0")])
def test_qos_decides_whether_a_preempted_job_is_requeued(accounted, mode, restarts):
    accounted.slurm(
        "sacctmgr", "-i", "modify", "qos", "low", "set", f"PreemptMode={mode}", check=False
    )
    sleeps = "sh -c '[ $SLURM_RESTART_COUNT ] || { echo ready; sleep 600; }'"
    job = accounted.submit(
        "-w gpu08 --exclusive -q low", f"ddplaunch --no-python {sleeps}\n{AFTER}", "."
    )
    job.wait_for("ready")
    accounted.submit("-w gpu08 --exclusive", "true", ".")
    log = job.finish().out
    assert (job.field("Restarts"), "after 0 in start 0" in log) == (restarts, False), log


def test_preempted_job_of_a_hidden_partition_is_requeued(site):
    sleeps = "sh -c '[ $SLURM_RESTART_COUNT ] || { echo ready; sleep 600; }'"
    job = site.submit("-w gpu08 -p low", f"ddplaunch --no-python {sleeps}\n{AFTER}", ".")
    job.wait_for("ready")
    site.submit("-w gpu08 --exclusive", "true", ".")
    assert re.findall("(?m)^after.*", succeeded(job.finish()).out) == ["after 0 in start 1"]
