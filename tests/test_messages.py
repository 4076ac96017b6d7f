"""send and recv. The checks of what arrives are in scripts/exchange.py."""

import re

import pytest
from support.gpus import REAL_GPU, needs_gpu
from support.processes import SCRIPTS, ddplaunch, run, succeeded, write

from ddplaunch import LaunchError, recv

pytestmark = pytest.mark.local


# Like NCCL, cuda:gloo leaves the world with no backend for CPU tensors.
@pytest.mark.full
@pytest.mark.parametrize("backend", ["gloo", "cuda:gloo"])
def test_any_value_arrives_whole_and_in_order(backend):
    result = ddplaunch("--nproc-per-node=4", "--timeout=60", SCRIPTS / "exchange.py", backend, 150)
    assert succeeded(result).out == "ok\n" * 4


@pytest.mark.core
def test_bad_calls_name_the_fix_and_leave_both_kinds_of_message_working():
    script = """
        import numpy, torch, torch.distributed as dist
        from ddplaunch import LaunchError, recv, send
        if dist.get_rank():
            raw = torch.zeros(2)
            pending = dist.irecv(raw, 0)
            assert recv() == ("ours", 0)
            pending.wait()
            assert raw.tolist() == [1, 1]
            raise SystemExit
        for call, *arguments in [
            (send, 1, 0), (send, 1, 2), (send, 1, None), (recv, -1), (recv, "1"),
            (send, {"ids": [torch.ones(1), numpy.ones(1)]}, 1),
            (send, torch.ones(2).to_sparse(), 1), (send, torch.ones(2, device="meta"), 1),
        ]:
            try:
                call(*arguments)
            except LaunchError as error:
                print(error)
        send("ours", 1)
        dist.send(torch.ones(2), 1)
    """
    lines = succeeded(ddplaunch("--nproc-per-node=2", write("t.py", script))).out.splitlines()
    given = ["dst=0", "dst=2", "dst=None", "src=-1", "src='1'"]
    assert lines[:5] == [f"rank 0 gave {each}. Name another rank, from 0 to 1." for each in given]
    assert re.match(r"send cannot carry a numpy\.ndarray\. Convert it to a tensor", lines[5])
    assert ["to_dense()" in line for line in lines[6:]] == [True, True]


def test_message_needs_a_group():
    with pytest.raises(LaunchError, match=r"recv\(\) needs a process group.*init\(\) first\.$"):
        recv()


def test_helpers_work_in_a_group_that_no_launcher_knows_of():
    script = """
        import os, torch, torch.distributed as dist, ddplaunch
        child = os.fork()
        rank = 0 if child else 1
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        ddplaunch.save_checkpoint(f"rank {rank}'s", "saved")
        state, total = ddplaunch.load_checkpoint("saved"), torch.ones(1)
        dist.all_reduce(total, group=ddplaunch.group([0, 1]))
        if rank:
            ddplaunch.send([state, total.item()], 0)
        else:
            print(ddplaunch.recv())
            os.wait()
    """
    assert succeeded(run("python", write("t.py", script))).out == """(["rank 1's", 2.0], 1)\n"""


@needs_gpu
@pytest.mark.parametrize("backend", ["gloo", "cuda:gloo"])
def test_gpu_tensors_arrive_on_the_receivers_device(backend):
    script = """
        import sys, torch, ddplaunch
        ctx = ddplaunch.init(sys.argv[1])
        if ctx.is_main:
            for dst in (1, 2):
                ddplaunch.send([torch.arange(6, device="cuda")[::2], torch.ones(1)], dst)
        else:
            (first, second), _ = ddplaunch.recv()
            print(ctx.rank, first.tolist(), first.device, second.device)
    """
    result = ddplaunch("--devices=0,0,cpu", write("t.py", script), backend, env=REAL_GPU)
    lines = sorted(succeeded(result).out.splitlines())
    assert lines == ["1 [0, 2, 4] cuda:0 cpu", "2 [0, 2, 4] cpu cpu"]
