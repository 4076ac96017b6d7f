"""spawn(), from a script and from something like a notebook: a function that is in no file."""

import linecache
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
from support.gpus import contexts, standin
from support.processes import Running, clean_env, run, succeeded, write

from ddplaunch import LaunchError, RankError, spawn

pytestmark = pytest.mark.local


@pytest.fixture(autouse=True)
def _temporary_files_are_removed(monkeypatch, tmp_path):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(os, "environ", clean_env(TMPDIR=tmp_path / "tmp"))
    yield
    assert not [name for name in os.listdir(tmp_path / "tmp") if "torchinductor" not in name]


def from_cell(source, monkeypatch):
    """Define `work` as IPython would."""
    monkeypatch.setitem(
        linecache.cache, "/cell/1.py", (0, None, source.splitlines(True), "/cell/1.py")
    )
    names = {"__name__": "__main__"}
    exec(compile(source, "/cell/1.py", "exec"), names)
    return names["work"]


def test_results_come_in_rank_order_and_output_reaches_replaced_streams(capsys, monkeypatch):
    write("elsewhere/helper.py", "OFFSET = 100")
    monkeypatch.syspath_prepend(Path("elsewhere").absolute())
    os.environ.update(RANK="5", WORLD_SIZE="8", TORCHELASTIC_RUN_ID="outer")

    def work(rank, scale):
        import helper
        import torch

        total = torch.tensor(rank * scale)
        torch.distributed.all_reduce(total)
        print(f"é from {rank}")
        print("warning", file=sys.stderr)
        if rank == 2:
            sys.exit(0)
        return total + helper.OFFSET + rank

    assert spawn(work, 10, nproc=3) == [130, 131, None]
    out, err = capsys.readouterr()
    assert (sorted(out.splitlines()), err) == ([f"é from {n}" for n in range(3)], "warning\n" * 3)


def test_first_failure_is_raised_with_its_traceback(monkeypatch):
    source = """import torch
def work(rank):
    if rank == 1:
        raise KeyError("no such shard")
    torch.distributed.barrier()
"""
    with pytest.raises(RankError, match=r"^rank 1 on \S+ raised KeyError") as caught:
        spawn(from_cell(source, monkeypatch), nproc=2)
    assert (caught.value.rank, caught.value.status) == (1, 1)
    assert 'line 4, in work\n    raise KeyError("no such shard")' in str(caught.value)


@pytest.mark.parametrize(
    ("work", "status", "message"),
    [
        (lambda rank: os.abort(), 134, "killed by SIGABRT"),
        (lambda rank: threading.Lock(), 1, r"cannot bring back .*lock.*can be pickled\.$"),
    ],
)
def test_rank_that_gives_no_result_is_explained(work, status, message):
    with pytest.raises(RankError, match=message) as caught:
        spawn(work, nproc=1)
    assert caught.value.status == status


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([lambda: 0], {}, r"cannot call <lambda>\(rank, \*args\).*takes the rank first"),
        (["train"], {}, "not a callable"),
        ([print, threading.Lock()], {}, r"cannot pass print .*inside the function\.$"),
        ([print], {"nproc": 0}, "--nproc-per-node"),
        ([print], {"devices": [0, 0]}, r"names GPU 0, but \S+ has 0 GPUs"),
    ],
)
def test_bad_calls_start_no_rank(arguments, options, message):
    with pytest.raises(LaunchError, match=message):
        spawn(*arguments, **options)


@pytest.mark.standin
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_function_written_for_mp_spawn_runs_on_its_devices_with_no_main_guard(start):
    script = """
        import os, torch, torch.distributed as dist, ddplaunch
        def work(rank, size):
            os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12345")
            dist.init_process_group("gloo", rank=rank, world_size=size)
            torch.ones(1).cuda()
            dist.barrier()
            dist.destroy_process_group()
            return rank
        print(ddplaunch.spawn(work, 2, devices="0,1"))
    """
    env = standin(DDPLAUNCH_START=start)
    assert succeeded(run("python", write("t.py", script), env=env)).out == "[0, 1]\n"
    assert contexts() == {0: [0], 1: [1]}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_or_killed_caller_leaves_nothing_even_if_ranks_ignore_signals(number):
    script = """
        import os, signal, ddplaunch, psutil
        def work(rank):
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
            print("waiting")
            signal.pause()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            ddplaunch.spawn(work, nproc=2)
        except KeyboardInterrupt:
            print("left:", psutil.Process().children(recursive=True))
    """
    caller = Running(["python", write("t.py", script)])
    caller.wait_for("waiting", count=2)
    assert os.listdir("tmp")
    os.killpg(caller.process.pid, number)
    assert ("left: []" in caller.finish().out) == (number == signal.SIGINT)
