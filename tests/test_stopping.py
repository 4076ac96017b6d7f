"""Warnings, the time limit, pre-emption and requeueing."""

import os
import re
import signal

import psutil
import pytest
import torch
from support.cluster import shell
from support.processes import EXAMPLES, Running, ddplaunch, succeeded, wait_until, write

from ddplaunch import load_checkpoint

pytestmark = pytest.mark.local

# The ranks run at different speeds, with no collective to keep them in step.
LOOP = """
    import itertools, os, signal, sys, time, torch, ddplaunch

    if __name__ == "__main__":
        ctx = ddplaunch.init()
        method = ("fork", "spawn")[ctx.rank % 2] if "loader" in sys.argv else None
        data = torch.utils.data.DataLoader(
            range(10**9), num_workers=int(bool(method)), multiprocessing_context=method
        )
        if "handler" in sys.argv:
            for number in (signal.SIGUSR1, signal.SIGTERM):
                signal.signal(number, lambda number, _: os.write(1, b"handled %d\\n" % number))
        if os.environ.get("SLURM_RESTART_COUNT"):
            sys.exit(print("resumed"))
        batches = iter(data)
        for call, _ in enumerate(batches):
            if ctx.should_stop():
                break
            if call == 0:
                os.write(1, b"looping %d %d\\n" % (ctx.rank, os.getpid()))
            time.sleep(0.002 * (ctx.rank + 1))
        for _ in range(20):  # the workers are still alive
            next(batches)
        os.write(1, b"stopped at %d\\n" % call)
        if "requeue" in sys.argv:
            ctx.requeue()
"""


def pid_of(log, rank):
    return int(re.search(rf"looping {rank} (\d+)", log)[1])


def assert_stopped_together(log, ranks):
    calls = re.findall(r"stopped at (\d+)", log)
    assert (len(calls), len(set(calls))) == (ranks, 1), log


def start_job(cluster, *words, options="-N2", launcher="exec ddplaunch", ranks=2):
    job = cluster.submit(options, f"{launcher} {shell(write('t.py', LOOP), *words)}", ".")
    job.wait_for("looping", ranks)
    return job


@pytest.mark.core
@pytest.mark.full
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_signal_to_one_rank_stops_all_on_the_same_call(number):
    launch = Running(["ddplaunch", "--nproc-per-node=4", write("t.py", LOOP)])
    launch.wait_for("looping", 4)
    os.kill(pid_of(launch.out, 2), number)
    assert_stopped_together(succeeded(launch.finish()).out, 4)


@pytest.mark.full
@pytest.mark.parametrize(
    "scancel",
    [["-s", "USR1"], ["-b", "-s", "USR1"], ["-s", "TERM"], ["-b", "-s", "TERM"]],
    ids=" ".join,
)
def test_slurms_signal_spares_loader_workers_and_reaches_the_scripts_handler_once(cluster, scancel):
    job = start_job(cluster, "loader", "handler")
    cluster.slurm("scancel", *scancel, job.id if "-b" in scancel else f"{job.id}.0")
    log = succeeded(job.finish()).out
    assert_stopped_together(log, 2)
    assert log.count(f"handled {getattr(signal, f'SIG{scancel[-1]}').value}") == 2


def test_signal_to_one_nodes_agent_stops_every_node(cluster):
    job = start_job(cluster)
    psutil.Process(pid_of(job.log, 1)).parent().parent().terminate()
    assert_stopped_together(succeeded(job.finish()).out, 2)


def test_warning_during_start_up_is_kept_and_one_that_nobody_wants_is_ignored():
    script = """
        import os, time, ddplaunch
        print("starting")
        while not os.path.exists("go"): time.sleep(0.05)
        ctx = ddplaunch.init()
        while not ctx.should_stop(): time.sleep(0.01)
    """
    launch = Running(["ddplaunch", write("t.py", script)])
    launch.wait_for("starting")
    agent = psutil.Process(launch.process.pid)
    for process in [*agent.children(recursive=True), agent]:
        process.send_signal(signal.SIGUSR1)
    write("go", "")
    succeeded(launch.finish())


def test_scripts_own_term_handler_has_slurms_grace_time_after_a_peer_has_died(cluster):
    script = """
        import signal, sys, time, torch.distributed as dist
        if dist.get_rank() == 0:
            signal.signal(signal.SIGTERM, lambda *_: (time.sleep(4), print("saved"), sys.exit()))
        print("up")
        time.sleep(600)
    """
    job = cluster.submit("-N1 -n2", shell("exec", "ddplaunch", write("t.py", script)), ".")
    job.wait_for("up\n", 2)
    cluster.slurm("scancel", job.id)
    assert "saved" in job.finish().out


@pytest.mark.soak
@pytest.mark.parametrize("launcher", ["exec srun ddplaunch", "exec srun python"])
def test_only_the_warned_array_task_is_requeued(cluster, launcher):
    body = f"[ $SLURM_ARRAY_TASK_ID = 1 ] || exec echo sibling\n{launcher}"
    job = start_job(cluster, "requeue", options="-N1 -n2 --array=0-1", launcher=body)
    cluster.slurm("scancel", "-s", "USR1", f"{job.id}_1")
    log = succeeded(job.finish()).out
    assert_stopped_together(log, 2)
    assert [log.count(text) for text in ("requeueing job", "resumed", "sibling")] == [1, 2, 1]


def test_cancelled_job_saves_but_is_not_requeued(cluster):
    job = start_job(cluster, "requeue")
    cluster.slurm("scancel", job.id)
    log = job.finish().out
    assert_stopped_together(log, 2)
    assert f"not requeued: job {job.id} was cancelled" in log
    assert (job.field("JobState"), job.field("Restarts")) == ("CANCELLED", "0")


@pytest.mark.full
def test_job_that_slurm_has_requeued_is_not_requeued_again(cluster):
    job = start_job(cluster, "requeue")
    cluster.slurm("scontrol", "requeue", job.id)
    log = succeeded(job.finish()).out
    assert f"Slurm has requeued job {job.id} already" in log
    assert (log.count("resumed"), job.field("Restarts")) == (2, "1")


def test_job_that_reaches_its_time_limit_is_requeued(cluster):
    job = start_job(cluster, "requeue", options="-N1 --time=10", ranks=1)
    cluster.slurm("scontrol", "update", f"JobId={job.id}", "EndTime=now+2")
    job.wait_for("requeueing job")
    wait_until(lambda: job.field("Restarts") == "1", "the requeue")
    assert "DUE TO TIME LIMIT" in job.log


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "flag", "message"),
    [
        ("-N1", "--max-requeues=0", "Raise --max-requeues."),
        ("-N1 --no-requeue", "", "sbatch --requeue."),
    ],
)
def test_requeue_that_cannot_happen_fails_the_job_with_the_fix(cluster, options, flag, message):
    script = write("t.py", "import ddplaunch; ddplaunch.init().requeue()")
    result = cluster.submit(options, f"ddplaunch {flag} {script}", ".").finish()
    assert result.status == 1
    assert result.out.endswith(f"{message}\n")


@pytest.mark.soak
def test_example_resumes_after_a_requeue_with_the_same_weights_to_the_bit(cluster):
    train = [EXAMPLES / "train.py", "--steps=120", "--batch=6", "--checkpoints"]
    job = cluster.submit(
        "-N2 -n3", shell("exec", "ddplaunch", *train, "warned"), ".", {"OMP_NUM_THREADS": 1}
    )
    job.wait_for("step 1/120")
    cluster.slurm("scancel", "-b", "-s", "USR1", job.id)
    assert 0 < int(re.search(r"resumed after step (\d+)", succeeded(job.finish()).out)[1]) < 120
    succeeded(ddplaunch("--nproc-per-node=3", *train, "whole", env={"OMP_NUM_THREADS": 1}))
    warned, whole = (load_checkpoint(folder) for folder in ("warned", "whole"))
    assert warned["step"] == whole["step"] == 120
    assert all(torch.equal(warned["model"][name], value) for name, value in whole["model"].items())
