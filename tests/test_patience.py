"""Work that is under way gets its time, and whatever is cut off is named."""

import re
import signal
from pathlib import Path

import pytest
from support.cluster import shell
from support.processes import Running, ddplaunch, run, succeeded, write
from support.reports import HOST, verdict_of

from ddplaunch import load_checkpoint

pytestmark = pytest.mark.local

CLEANS_UP = """
    import atexit, signal, sys, time, torch.distributed as dist
    def save(*_):
        time.sleep(float(sys.argv[2]))
        print("saved")
    saver = sys.argv[1]
    if dist.get_rank() == 1 and saver == "exit-handler":
        atexit.register(save)
    if dist.get_rank() == 0 and saver == "term-handler":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(save()))
    dist.barrier()
    assert dist.get_rank() == 0
    time.sleep(600)
"""
VERDICT = f"rank 1 on {HOST} raised AssertionError"


@pytest.mark.full
@pytest.mark.parametrize("saver", ["exit-handler", "term-handler"])
def test_handler_that_is_at_work_finishes_after_a_failure(saver):
    result = ddplaunch("--nproc-per-node=2", write("t.py", CLEANS_UP), saver, 5)
    assert (result.status, result.out, verdict_of(result.err)) == (1, "saved\n", VERDICT)
    assert "was killed" not in result.err


@pytest.mark.full
@pytest.mark.parametrize(("saver", "rank"), [("exit-handler", 1), ("term-handler", 0)])
def test_handler_that_outlasts_the_timeout_is_named(saver, rank):
    flags = ["--nproc-per-node=2", "--shutdown-timeout=20"]  # The other rank needs time to exit.
    result = ddplaunch(*flags, write("t.py", CLEANS_UP), saver, 600)
    assert (result.status, verdict_of(result.err)) == (1, VERDICT)
    (line,) = [line for line in result.err.splitlines() if "was killed" in line]
    assert f"rank {rank} on {HOST}" in line
    assert line.endswith("(--shutdown-timeout)")


def test_program_that_traps_term_gets_its_time():
    program = """
        if [ $RANK = 1 ]; then until [ -e up ]; do sleep 0.05; done; exit 3; fi
        trap 'sleep 4; echo saved; exit' TERM
        touch up; while :; do sleep 0.05; done
    """
    result = ddplaunch("--nproc-per-node=2", "--no-python", "sh", "-c", program)
    assert (result.status, result.out) == (3, "saved\n")


def test_ranks_that_only_wait_do_not_get_that_time():
    script = """
        import signal, time, torch, torch.distributed as dist
        signal.signal(signal.SIGTERM, lambda *_: None)
        pair = dist.new_group([0, 1])
        dist.barrier()
        if dist.get_rank() == 2: time.sleep(1); raise ValueError
        dist.recv(torch.ones(1), 1 - dist.get_rank(), pair)
    """
    result = ddplaunch("--nproc-per-node=3", "--shutdown-timeout=1h", write("t.py", script))
    # Once one of them is killed, the other may fail to receive and so leave by itself.
    assert re.search(r"ranks? [01]\S* on \S+ (was|were) killed: waiting for other", result.err)


@pytest.mark.full
def test_finaliser_has_no_deadline_and_a_failed_ranks_gets_its_time():
    script = """
        import sys, time, torch
        class Saver:
            def __init__(self): self.cycle = self
            def __del__(self):
                time.sleep(4)
                print("saved")
        def main():
            saver = Saver()
        main()
        sys.exit(int(sys.argv[1]))
    """
    assert ddplaunch("--shutdown-timeout=1", write("t.py", script), 0)[:2] == (0, "saved\n")
    assert ddplaunch("t.py", 3)[:2] == (3, "saved\n")


HANDLERS = {
    "function": "warned",
    "partial": "functools.partial(warned, 0)",
    "replaces-itself": "lambda *_: (signal.signal(signal.SIGUSR1, signal.SIG_IGN), warned())",
}


@pytest.mark.full
@pytest.mark.parametrize("handler", HANDLERS.values(), ids=HANDLERS)
def test_rank_inside_its_own_handler_is_not_even_sent_term(handler):
    script = f"""
        import functools, os, signal, subprocess, sys, time, torch
        def warned(*_):
            if os.environ["RANK"] == "0":
                subprocess.run("touch in; sleep 5; echo requeued", shell=True)
            while not os.path.exists("in"): time.sleep(0.05)
            sys.exit(255)
        signal.signal(signal.SIGUSR1, {handler})
        time.sleep(1)
        print("up", file=sys.stderr)
        time.sleep(600)
    """
    launch = Running(["ddplaunch", "--nproc-per-node=2", write("t.py", script)])
    launch.wait_for("up\n", 2)
    launch.process.send_signal(signal.SIGUSR1)
    result = launch.finish()
    assert (result.status, result.out, "was killed" in result.err) == (255, "requeued\n", False)


@pytest.mark.full
def test_handler_that_requeues_the_job_itself_gets_its_time(cluster):
    script = """
        import os, signal, subprocess, sys, time, torch.distributed as dist
        def warned(*_):
            if dist.get_rank() == 0:
                subprocess.run("sleep 5; scontrol requeue $SLURM_JOB_ID", shell=True)
            sys.exit(255)
        signal.signal(signal.SIGUSR1, warned)
        signal.signal(signal.SIGTERM, lambda *_: None)
        print("start", os.environ.get("SLURM_RESTART_COUNT", 0))
        time.sleep(0 if "SLURM_RESTART_COUNT" in os.environ else 600)
    """
    job = cluster.submit("-N2", shell("exec", "ddplaunch", write("t.py", script)), ".")
    job.wait_for("start 0", 2)
    cluster.slurm("scancel", "--signal=USR1", job.id)
    assert succeeded(job.finish()).out.count("start 1") == 2


@pytest.mark.full
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_what_python_joins_at_exit_has_no_deadline(start):
    script = """
        import multiprocessing, threading, time, torch
        def write(name, seconds):
            time.sleep(seconds)
            open(name, "w").close()
        multiprocessing.get_context("fork").Process(target=write, args=["process", 6]).start()
        threading.Thread(target=write, args=["thread", 2]).start()
    """
    succeeded(ddplaunch("--shutdown-timeout=1", "--start", start, write("t.py", script)))
    assert Path("process").exists() and Path("thread").exists()


def test_detached_copy_finishes_and_a_daemon_is_named():
    program = "setsid sh -c 'sleep 1; touch copied' & setsid sleep 600 &"
    result = succeeded(ddplaunch("--shutdown-timeout=5", "--no-python", "sh", "-c", program))
    assert Path("copied").exists()
    assert f"`sleep 600` on {HOST} was killed" in verdict_of(result.err)


def test_save_may_take_longer_than_a_collective():
    script = """
        import time, ddplaunch
        class Slow:
            def __reduce__(self):
                time.sleep(7)
                return int, ()
        ddplaunch.init()
        ddplaunch.save_checkpoint({"state": Slow()}, "ck")
    """
    succeeded(ddplaunch("--nproc-per-node=2", "--timeout=4", write("t.py", script)))
    assert load_checkpoint("ck", weights_only=False) == {"state": 0}


@pytest.mark.full
@pytest.mark.parametrize("hook", ["", "sys.excepthook = print"])
def test_save_after_the_scripts_own_group_has_ended_has_one_writer(cluster, hook):
    script = f"""
        import os, sys, torch.distributed as dist, ddplaunch
        rank = int(os.environ["SLURM_PROCID"])
        dist.init_process_group("gloo", f"file://{{os.getcwd()}}/meet", rank=rank, world_size=3)
        {hook}
        dist.barrier()
        dist.destroy_process_group()
        ddplaunch.save_checkpoint(rank, "ck")
    """
    succeeded(
        cluster.submit("-N1 -n3", shell("srun", "python", write("t.py", script)), ".").finish()
    )
    assert ([file.name for file in Path("ck").glob("[!.]*")], load_checkpoint("ck")) == (
        ["checkpoint-00000001.pt"],
        0,
    )


@pytest.mark.parametrize("offset", [5000, 1 << 20])
def test_checkpoint_with_a_lost_stripe_is_an_error(offset):
    script = f"""
        import torch, ddplaunch
        ddplaunch.save_checkpoint(torch.ones(1_000_000), "ck")
        with open("ck/checkpoint-00000001.pt", "r+b") as file:
            file.seek({offset})
            file.write(bytes(4))
        ddplaunch.load_checkpoint("ck")
    """
    result = run("python", write("t.py", script))
    assert (result.status, "checkpoint-00000001.pt is damaged" in result.err) == (1, True)


def test_second_ctrl_c_ends_a_hung_job_that_has_had_a_term():
    script = """
        import signal, time, ddplaunch
        ddplaunch.init().should_stop()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: print("heard", number))
        print("up")
        while True: time.sleep(0.05)
    """
    launch = Running(["ddplaunch", "--shutdown-timeout=1h", write("t.py", script)])
    for text, number in (
        ("up\n", signal.SIGTERM),
        ("heard 15", signal.SIGINT),
        ("heard 2", signal.SIGINT),
    ):
        launch.wait_for(text)
        launch.process.send_signal(number)
    result = launch.finish()
    assert (result.status, result.out.count("heard 15")) == (143, 1)
