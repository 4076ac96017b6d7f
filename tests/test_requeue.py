"""A job is requeued exactly when it should be, whatever Slurm's controller is doing."""

import re
import signal
from pathlib import Path

import psutil
import pytest
from support.cluster import shell
from support.processes import Running, marked, run, succeeded, wait_until, write

pytestmark = pytest.mark.local

SAVES = """
    import os, sys, time, ddplaunch
    def wait_for(name):
        while not os.path.exists(name): time.sleep(0.05)
    if os.environ.get("SLURM_RESTART_COUNT"):
        sys.exit(print("resumed"))
    if "early" in sys.argv:
        ddplaunch.init(defer_term=True)
        print("ready", os.getpid())
        wait_for("go")
    ctx = ddplaunch.init()
    print("ready", os.getpid())
    while not ctx.should_stop(): time.sleep(0.05)
    print("saving")
    wait_for("go")
    ctx.requeue()
"""


def start(cluster, *words, options="-N1", before=()):
    job = cluster.submit(
        options, shell("exec", "ddplaunch", *before, write("t.py", SAVES), *words), "."
    )
    job.wait_for("ready ")
    return job


def batch_shell(job):
    (found,) = [each for each in marked(job.mark) if each.name() == "ddplaunch"]
    return found


def test_refused_requeue_with_no_agent_is_no_success():
    script = (
        "import atexit; atexit.register(print, 'bye'); import ddplaunch; ddplaunch.init().requeue()"
    )
    result = run("python", "-c", script)
    assert (result.status, result.out, "not requeued" in result.err) == (1, "bye\n", True)


@pytest.mark.full
def test_refused_requeue_under_bare_srun_fails_the_job(cluster):
    script = write("t.py", "import ddplaunch; ddplaunch.init().requeue()")
    result = cluster.submit("-N1 -n2 --no-requeue", f"srun python {script}", ".").finish()
    assert (result.status, result.out.count("not requeued")) == (1, 1)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_defer_term_keeps_a_term_for_the_first_should_stop(start_method):
    launch = Running(["ddplaunch", "--start", start_method, write("t.py", SAVES), "early"])
    launch.wait_for("ready ")
    agent = psutil.Process(launch.process.pid)
    for process in [*agent.children(recursive=True), agent]:
        process.terminate()
    write("go", "")
    result = launch.finish()
    assert (result.status, "saving" in result.out, "not requeued" in result.err) == (1, True, True)


@pytest.mark.full
def test_requeue_from_below_a_program_is_reported_as_one(cluster):
    job = start(cluster, before=["--no-python", "sh", "-c", 'python -u "$0"; exit $?'])
    write("go", "")
    cluster.slurm("scancel", "-b", "-s", "USR1", job.id)
    log = succeeded(job.finish()).out
    assert (log.count("requeueing job"), "resumed" in log, "from outside" in log) == (
        1,
        True,
        False,
    )


@pytest.mark.soak
def test_warning_and_requeue_outlast_a_controller_that_is_away(cluster):
    job = start(cluster, options="-N2")
    job.wait_for("ready ", 2)
    with cluster.controller_away():
        batch_shell(job).send_signal(signal.SIGUSR1)
        write("go", "")
        wait_until(lambda: "controller is away" in job.log, lambda: job.log)
    assert succeeded(job.finish()).out.count("resumed") == 2


def test_term_reaches_the_ranks_while_the_controller_is_away(cluster):
    job = cluster.submit("-N2", "exec ddplaunch --no-python sh -c 'echo ready $$; sleep 600'", ".")
    job.wait_for("ready ", 2)
    ranks = list(map(int, re.findall(r"ready (\d+)", job.log)))
    with cluster.controller_away():
        batch_shell(job).terminate()
        wait_until(lambda: not any(map(psutil.pid_exists, ranks)), "their end")
    result = job.finish()
    assert (result.status, "stopped by SIGTERM from outside" in result.out) == (143, True)


def preempt(cluster, job):
    cluster.submit(f"-w {job.field('BatchHost')} --exclusive", "true", ".")
    job.wait_for("saving")


@pytest.mark.full
def test_preempted_job_saves_and_runs_again(cluster):
    job = start(cluster, options="-N1 -p low")
    write("go", "")
    preempt(cluster, job)
    assert "resumed" in succeeded(job.finish()).out


def test_preempted_job_that_is_cancelled_while_it_saves_stays_cancelled(cluster):
    job = start(cluster, options="-N1 -p low")
    preempt(cluster, job)
    cluster.slurm("scancel", job.id)
    write("go", "")
    assert f"not requeued: job {job.id} was cancelled" in job.finish().out
    assert (job.field("JobState"), job.field("Restarts")) == ("CANCELLED", "0")


def test_scontrol_that_slurms_own_signal_kills_is_asked_again(cluster):
    once = '#!/bin/bash\nmkdir "hit $*" 2>/dev/null && kill $$\nPATH=${PATH#*:} exec scontrol "$@"'
    write("bin/scontrol", once).chmod(0o755)
    script = write("t.py", "import ddplaunch; ddplaunch.init().requeue()")
    job = cluster.submit("-N1 --no-requeue", f"PATH=$PWD/bin:$PATH srun ddplaunch {script}", ".")
    log = job.finish().out
    assert ("sbatch --requeue." in log, "away" in log, any(Path().glob("hit *show job*"))) == (
        True,
        False,
        True,
    )
