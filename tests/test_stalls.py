"""A stall is named long before torch's timeout, and a slow rank once. Healthy runs hear nothing."""

import re
import textwrap
import time

import pytest
from support.processes import SCRIPTS, Running, ddplaunch, marked, succeeded, wait_until, write
from support.reports import HOST, report_of, verdict_of

pytestmark = pytest.mark.local

TOP = "import ctypes, os, signal, time, torch, torch.distributed as dist\n"
TOP += "rank = dist.get_rank(); dist.barrier()\n"
# Start-up gets ten times this, and importing torch on a crowded machine can take over 30 s.
LIMIT = "--stall-timeout=6"
HELD_UP = "rank {} on " + HOST + " held up the others for 6 s (--stall-timeout)"
SOAK_S = 600


def script(body):
    return write("t.py", TOP + textwrap.dedent(body).lstrip("\n"))


def stalled(body, ranks=2, *flags):
    return ddplaunch(f"--nproc-per-node={ranks}", LIMIT, *flags, script(body))


WRAPPED = """
    from torch.distributed.fsdp import fully_shard
    model = torch.nn.Linear(2, 2)
    model = {}
    for step in range(9):
        loss = model(torch.ones(2)).sum()
        if (rank, step) == (1, 2): time.sleep(600)
        loss.backward()
"""
# The small one ends first, which leaves Gloo's count of finished collectives one short.
OVERTAKEN = """
    works = [dist.all_reduce(torch.ones(n), async_op=True) for n in (1 << 23, 1)]
    for work in works: work.wait()
    if rank == 1: time.sleep(600)
    dist.all_reduce(torch.ones(1), async_op=True).wait()
"""
ONE_IS_STUCK = {
    "overtaken": OVERTAKEN,
    "lock": "if rank == 1: ctypes.PyDLL(None).sleep(600)\ndist.barrier()",
    "stopped": "if rank == 1: os.kill(os.getpid(), signal.SIGSTOP)\ndist.barrier()",
    "recv": "time.sleep(600) if rank == 1 else dist.recv(torch.ones(1), 1)",
    "ddp": WRAPPED.format("torch.nn.parallel.DistributedDataParallel(model)"),
    "fsdp": WRAPPED.format("fully_shard(model)"),
}


@pytest.mark.parametrize("how", ONE_IS_STUCK)
def test_stuck_rank_is_named(how):
    # Loading FSDP is a pause too, so that comes before the first progress.
    text = TOP.replace("; dist.barrier()", "\n" if how in ("ddp", "fsdp") else "; dist.barrier()")
    file = write("t.py", text + textwrap.dedent(ONE_IS_STUCK[how]))
    result = ddplaunch("--nproc-per-node=2", LIMIT, file)
    assert (result.status, verdict_of(result.err)) == (1, HELD_UP.format(1))


@pytest.mark.core
def test_stuck_rank_of_a_subgroup_is_named():
    body = """
        pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
        if rank == 3: time.sleep(600)
        dist.all_reduce(torch.ones(1), group=pair)
        dist.barrier()
    """
    assert verdict_of(stalled(body, 4).err) == HELD_UP.format(3)


@pytest.mark.full
@pytest.mark.parametrize(("ranks", "who"), [(1, "rank 0"), (2, "ranks 0-1")])
def test_all_are_stuck(ranks, who):
    result = stalled("time.sleep(600)", ranks)
    assert verdict_of(result.err) == f"{who} on {HOST} made no progress for 6 s (--stall-timeout)"
    assert "t.py:3" in report_of(result.err)


@pytest.mark.core
@pytest.mark.full
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_stuck_loader_workers_own_stack_is_shown(method):
    text = f"""
        import time, torch
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 9
            def __getitem__(self, n): return time.sleep(600 * (n == 5)) or n
        if __name__ == "__main__":
            how = dict(num_workers=1, multiprocessing_context="{method}")
            loader = torch.utils.data.DataLoader(Data(), **how)
            for batch in loader: torch.distributed.all_reduce(batch)
    """
    result = ddplaunch(LIMIT, write("t.py", text))
    assert "is at t.py:4, in a DataLoader worker" in report_of(result.err)
    assert "line 4, in __getitem__" in report_of(result.err)


def test_time_in_which_the_job_is_suspended_is_no_stall():
    body = "print('ready')\nwhile not os.path.exists('go'): dist.barrier(); time.sleep(0.05)"
    launch = Running(["ddplaunch", LIMIT, script(body)])
    launch.wait_for("ready")
    time.sleep(1)  # for its first progress to count
    for process in (everyone := marked(launch.mark)):
        process.suspend()
    time.sleep(8)  # the suspension itself
    for process in everyone:
        process.resume()
    time.sleep(1)
    write("go", "")
    succeeded(launch.finish())


def test_stuck_rank_is_named_although_sends_have_made_the_counts_differ():
    body = """
        for peer in (1, 2) * 3:
            if rank == 0: dist.send(torch.ones(1), peer)
            if rank == peer: dist.recv(torch.ones(1), 0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        time.sleep(600) if rank == 0 else loss.backward()
    """
    assert verdict_of(stalled(body, 3).err) == HELD_UP.format(0)


@pytest.mark.full
def test_watch_off_leaves_nothing_of_ours_running_in_a_rank():
    text = """
        import faulthandler, os, torch
        from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks
        loop = torch.utils.data._utils.worker._worker_loop
        print(len(os.listdir("/proc/self/task")), len(hooks), faulthandler.is_enabled())
        print(getattr(loop, "__module__", None))
    """
    flags, env = ["--init=never", write("t.py", text)], {"OMP_NUM_THREADS": 1}
    assert ddplaunch(*flags, env=env).out == "2 1 True\nfunctools\n"
    assert (
        ddplaunch("--watch=off", *flags, env=env).out
        == "1 0 False\ntorch.utils.data._utils.worker\n"
    )
    refused = ddplaunch("--watch=off", LIMIT, "t.py")
    assert (refused.status, "--stall-timeout contradicts --watch" in refused.err) == (2, True)


def test_watching_keeps_none_of_the_scripts_objects_alive():
    text = """
        import sys, time, torch, weakref
        sys.setswitchinterval(1e-6)
        class Held: pass
        def step():
            held = Held()
            sum(range(2000))
            return weakref.ref(held)
        until = time.monotonic() + 3
        while time.monotonic() < until:
            assert step()() is None
    """
    succeeded(ddplaunch(write("t.py", text)))


def test_finalisers_of_a_steady_loop_run_in_the_scripts_own_thread():
    text = """
        import gc, threading, time, torch
        main, seen = threading.get_ident(), set()
        class Garbage:
            def __init__(self): self.cycle = self
            def __del__(self): seen.add(threading.get_ident() == main)
        for _ in range(10):
            gc.collect(0)
            while gc.get_count()[0] < gc.get_threshold()[0] - 8: Garbage()
            time.sleep(0.3)
        print(seen)
    """
    assert ddplaunch(write("t.py", text)).out == "{True}\n"


def test_restart_acts_on_a_stall():
    body = "time.sleep(600 * (os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'))"
    assert "restart 1 of 1" in succeeded(stalled(body, 2, "--max-restarts=1")).err


@pytest.mark.full
def test_start_up_steps_and_a_save_that_writes_are_no_stall():
    text = """
        import time, torch, torch.distributed as dist
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        time.sleep(9)
        for _ in range(45 * (dist.get_rank() == 0)):
            optimizer.step(); time.sleep(0.2)
        with open("big", "wb", buffering=0) as file:
            for _ in range(45 * (dist.get_rank() == 0)):
                file.write(bytes(1 << 17)); time.sleep(0.2)
        dist.barrier()
    """
    succeeded(ddplaunch("--nproc-per-node=2", LIMIT, write("t.py", text)))


def test_printing_is_progress_for_a_program_only():
    program = "for n in $(seq 20); do echo $n; sleep 0.2; done; sleep 600"
    result = ddplaunch("--stall-timeout=2", "--no-python", "sh", "-c", program)
    assert (result.status, result.out.split()[-1]) == (1, "20")
    assert stalled("while True: print('waiting' * 999); time.sleep(0.01)", 1).status == 1


def test_stacks_tells_ranks_apart_by_library_frames_without_slurm(hosts):
    write(
        "site-packages/library.py",
        "import time\ndef fit(rank):\n    if rank: time.sleep(600)\n    time.sleep(600)",
    )
    file = script(
        "import sys; sys.path.append('./site-packages'); import library; library.fit(rank)"
    )
    hosts.start("gpu08", "ddplaunch", "--nproc-per-node=3", file)
    expected = "rank 0 on gpu08 is in fit at t.py:3 (fit at library.py:4)\n"
    expected += "ranks 1-2 on gpu08 are in fit at t.py:3 (fit at library.py:3)\n"

    def shown(*flags):
        return hosts.run("gpu08", "ddplaunch", "stacks", *flags).out

    wait_until(lambda: shown() == expected, shown, deadline_s=60)
    assert re.findall(r'library.py", line (\d)', shown("--full")) == ["4", "3"]
    assert "no run of yours" in hosts.run("gpu09", "ddplaunch", "stacks").err


@pytest.mark.full
def test_slow_rank_is_named_once_and_the_job_goes_on():
    launch = Running(["ddplaunch", "--nproc-per-node=3", SCRIPTS / "steady_training.py", "slow"])
    launch.wait_for("steadily slower")
    write("enough", "")
    (line,) = succeeded(launch.finish()).err.splitlines()[1:]
    assert re.fullmatch(
        rf"ddplaunch: warning: rank 2 on {HOST} is steadily .* \d\d% of the time", line
    )


@pytest.mark.soak
@pytest.mark.timeout(SOAK_S + 200)
def test_healthy_training_with_evaluation_and_saves_on_rank_0_gives_no_alarm():
    launch = Running(
        [
            "ddplaunch",
            "--nproc-per-node=3",
            "--stall-timeout=20",
            SCRIPTS / "steady_training.py",
            SOAK_S,
        ]
    )
    launch.process.wait(SOAK_S + 100)
    assert succeeded(launch.finish()).err.splitlines()[1:] == []
