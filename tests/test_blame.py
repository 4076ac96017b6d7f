"""Who is blamed when scripts catch, wrap and hide their errors, as real ones do."""

import re
import signal
import textwrap

import pytest
from support.cluster import shell
from support.processes import Running, ddplaunch, succeeded, write
from support.reports import HOST, report_of, verdict_of

pytestmark = pytest.mark.local

TOP = "import contextlib, ctypes, os, sys, time, traceback, torch, torch.distributed as dist\n"
TOP += "rank = dist.get_rank()\n"
HELD_UP = f"rank 1 on {HOST} held up the others until a collective timed out"


def script(body):
    return write("t.py", TOP + textwrap.dedent(body).lstrip("\n"))


def two_ranks(body, *flags):
    return ddplaunch("--nproc-per-node=2", *flags, script(body))


@pytest.mark.full
@pytest.mark.parametrize(
    ("statement", "verdict"),
    [
        (
            'raise RuntimeError("Timed out waiting for data")',
            "RuntimeError: Timed out waiting for data",
        ),
        ('raise RuntimeError("gloo/transport: Connection reset by peer")', "reset by peer"),
        ('raise ValueError("\\nshard 7 is empty")', "raised ValueError: shard 7 is empty"),
        ("try: {}['key']\n    except KeyError: sys.exit(1)", "at t.py:5, after KeyError: 'key'"),
    ],
)
def test_own_error_is_the_cause_whatever_its_wording(statement, verdict):
    result = two_ranks(f"if rank == 1:\n    {statement}\ntime.sleep(600)")
    assert verdict_of(result.err).startswith(f"rank 1 on {HOST} ")
    assert (result.status, verdict_of(result.err)[-len(verdict) :]) == (1, verdict)


VICTIMS = {
    "exit": "try: dist.barrier()\nexcept Exception: traceback.print_exc(); sys.exit(1)",
    "wrap": "try: dist.barrier()\nexcept Exception: raise ValueError('step failed') from None",
    "exit-later": "try: dist.barrier()\nexcept Exception: traceback.print_exc()\nsys.exit(1)",
    "hard-exit": "try: dist.barrier()\nexcept Exception: traceback.print_exc(); os._exit(1)",
    "epoch-end": "try: next(iter(()))\nexcept StopIteration: dist.barrier()",
    "in-handler": "try: {}['key']\nexcept KeyError: dist.barrier()",
}


@pytest.mark.full
@pytest.mark.parametrize("victim", VICTIMS)
def test_victim_is_not_blamed_however_it_ends(victim):
    result = two_ranks(f"if rank == 1: time.sleep(600)\n{VICTIMS[victim]}", "--timeout=4")
    assert (result.status, verdict_of(result.err)) == (1, HELD_UP)
    assert f"rank 1 on {HOST} is at t.py:3" in report_of(result.err)
    assert "StopIteration, and was" not in result.err


RECEIVE = "dist.recv(torch.ones(1), 0)"
SLOW_EXITS = {
    "exit handler": f"atexit.register(linger); {RECEIVE}",
    "thread": f"threading.Thread(target=outlive).start(); {RECEIVE}",
    "clean-up": f"try: {RECEIVE}\n    except Exception: traceback.print_exc()\n    linger()",
}


@pytest.mark.parametrize("slow_exit", SLOW_EXITS)
def test_victim_is_not_blamed_for_where_it_stands_while_it_exits(slow_exit):
    """Rank 0 times out. That cuts off rank 1, whose own error is no timeout."""
    body = f"""
import atexit, threading
def linger(): open("lingers", "w").close(); time.sleep(600)
def outlive(): threading.main_thread().join(); linger()
def wait_for(file):
    while not os.path.exists(file): time.sleep(0.05)
if rank == 2: time.sleep(600)
if rank == 1:
    wait_for("timed-out")
    {SLOW_EXITS[slow_exit]}
try: dist.barrier()
finally: open("timed-out", "w").close(); wait_for("lingers")
"""
    result = ddplaunch("--nproc-per-node=3", "--timeout=4", "--shutdown-timeout=1", script(body))
    assert (result.status, verdict_of(result.err)) == (1, HELD_UP.replace("rank 1", "rank 2"))


def test_victim_of_a_crash_is_not_blamed_for_its_exit():
    result = two_ranks(f"if rank == 1: ctypes.string_at(0)\n{VICTIMS['exit']}")
    assert (result.status, verdict_of(result.err)) == (
        139,
        f"rank 1 on {HOST} was killed by SIGSEGV",
    )


@pytest.mark.full
@pytest.mark.parametrize("library", ["PyDLL", "CDLL"])
def test_taking_a_stack_does_not_end_the_call_that_it_shows(library):
    body = f"""
        def load_shard():
            ctypes.{library}(None).sleep(600)
            print("woke")
        if rank == 1: load_shard()
        dist.barrier()
    """
    result = two_ranks(body, "--timeout=4")
    assert (verdict_of(result.err), result.out) == (HELD_UP, "")
    assert "line 4, in load_shard" in report_of(result.err)


def test_error_that_might_have_been_caught_is_named_when_the_job_times_out():
    body = """
        with contextlib.nullcontext():
            try:
                if rank == 1: raise ValueError("bad batch")
                time.sleep(600)
            finally:
                dist.barrier()
    """
    result = two_ranks(body, "--timeout=4")
    assert result.status == 1
    assert f"rank 1 on {HOST} raised ValueError: bad batch" in report_of(result.err)


def test_term_shows_where_the_unfinished_rank_stood():
    body = """
        import atexit
        if rank == 1: sys.exit(atexit.register(print, "up") and 0)
        print("up"); time.sleep(600)
    """
    launch = Running(["ddplaunch", "--nproc-per-node=2", script(body)])
    launch.wait_for("up\n", 2)
    launch.process.send_signal(signal.SIGTERM)
    result = launch.finish()
    assert result.status == 143
    assert f"rank 0 on {HOST} is at t.py:5" in report_of(result.err)


# faulthandler rarely meets a half-built frame, and crashes. This frame makes it crash every time.
BAD_FRAME = """
import threading
def wait(inside):
    inside.set()
    time.sleep(600)
threading.Thread(target=wait, args=[inside := threading.Event()], daemon=True).start()
inside.wait()
fields = ctypes.cast(id(wait.__code__), ctypes.POINTER(ctypes.c_size_t))
fields[fields[:24].index(id(wait.__code__.co_filename))] = 4096
"""


@pytest.mark.parametrize("own", ["", "import faulthandler; faulthandler.enable()"])
def test_crash_while_the_stack_is_taken_at_term_is_no_fault_of_the_rank(own):
    body = f"{own}\n{BAD_FRAME}\nprint('up'); time.sleep(600)"
    launch = Running(["ddplaunch", "--nproc-per-node=2", script(body)])
    launch.wait_for("up\n", 2)
    launch.process.send_signal(signal.SIGTERM)
    result = launch.finish()
    assert (result.status, verdict_of(result.err)) == (
        143,
        f"the job was stopped by SIGTERM from outside, first seen on {HOST}",
    )


@pytest.mark.full
def test_crash_while_the_stack_is_taken_by_force_does_not_hide_the_hang():
    body = f"{BAD_FRAME}\nif rank == 1: ctypes.PyDLL(None).sleep(600)\ndist.barrier()"
    assert verdict_of(two_ranks(body, "--timeout=4").err) == HELD_UP


def test_report_is_out_before_slurms_kill_and_has_no_earlier_stacks(cluster):
    body = """
        import signal
        signal.signal(signal.SIGTERM, lambda *_: None)
        print("up")
        while not os.path.exists("go"): time.sleep(0.05)
        print("on")
        while True: time.sleep(0.05)
    """
    job = cluster.submit("-N2", shell("exec", "ddplaunch", script(body)), ".")
    job.wait_for("up\n", 2)
    assert "t.py:6" in succeeded(cluster.run("head", "ddplaunch", "stacks", job.id)).out
    write("go", "")
    job.wait_for("on\n", 2)
    cluster.slurm("scancel", job.id)
    log = job.finish().out
    assert "failed: the job was stopped by SIGTERM from outside" in report_of(log)
    assert re.search(r"ranks 0-1 on \S+ are at t.py:8", log)


def test_rank_that_is_killed_in_its_last_save_fails_the_job():
    body = """
        import ddplaunch
        class Dies:
            def __reduce__(self): os.kill(os.getpid(), 9)
        ctx = ddplaunch.init()
        print("up")
        while not ctx.should_stop(): time.sleep(0.05)
        if ctx.is_main: time.sleep(1); ddplaunch.save_checkpoint(Dies(), "ck")
        ctx.requeue()
    """
    launch = Running(
        [
            "ddplaunch",
            "--nproc-per-node=2",
            write("t.py", "import os, time\n" + textwrap.dedent(body)),
        ]
    )
    launch.wait_for("up\n", 2)
    launch.process.terminate()
    result = launch.finish()
    assert (result.status, verdict_of(result.err)) == (
        137,
        f"rank 0 on {HOST} was killed by SIGKILL",
    )
