"""NCCL's ways of failing, through the stand-in in support/fake_cuda. None has run on a GPU."""

import re
import textwrap
from pathlib import Path

import pytest
from support.gpus import cuda_calls, fake_gpus
from support.processes import ddplaunch, run, succeeded, write
from support.reports import HOST, report_of, verdict_of

pytestmark = pytest.mark.local

TOP = "import os, time, torch, torch.distributed as dist, sitecustomize as nccl\n"
TOP += "rank = int(os.environ['RANK'])\n"


def script(body):
    return write("t.py", TOP + textwrap.dedent(body).lstrip("\n"))


def test_group_connects_while_all_are_there_and_barrier_uses_the_ranks_device():
    body = "dist.init_process_group('nccl'); nccl.note('script'); dist.barrier()"
    succeeded(ddplaunch(script(body), env=fake_gpus("0,1")))
    assert cuda_calls(1)[1:] == ["group nccl world", "barrier on [1]", "script", "barrier on [1]"]


def test_group_that_starts_before_the_script_leaves_it_time_to_configure_nccl():
    succeeded(ddplaunch(script("nccl.note('script'); dist.barrier()"), env=fake_gpus("0,1")))
    assert cuda_calls(1)[1:] == ["group nccl world", "script", "barrier on [1]"]


def test_late_rank_0_is_blamed_and_not_those_that_wait_for_its_id():
    body = "time.sleep(600) if rank == 0 else nccl.give_up_on_unique_id()"
    result = ddplaunch(script(body), env=fake_gpus("0,1,2"))
    assert verdict_of(result.err).startswith(f"rank 0 on {HOST} held up the others")


def test_victims_of_the_watchdog_may_wait_at_any_line():
    body = """
        if rank < 3: nccl.watchdog_notices(rank)
        dist.barrier()
        if rank == 0: time.sleep(0.5); os.abort()
        if rank < 3: time.sleep(600)
        time.sleep(600)
    """
    result = ddplaunch(script(body), env=fake_gpus("0,1,2,3"))
    assert (result.status, verdict_of(result.err)[: 24 + len(HOST)]) == (
        134,
        f"rank 3 on {HOST} held up the o",
    )
    assert "ranks 1-2 wait at t.py:6" in report_of(result.err)


@pytest.mark.full
@pytest.mark.parametrize(
    "launcher", [["ddplaunch"], ["torchrun", "--standalone"]], ids=lambda words: words[0]
)
def test_teardown_that_waits_for_a_peer_at_work_fails_nobody(launcher):
    body = """
        import ddplaunch
        ddplaunch.init()
        if rank == 0: time.sleep(4); open("final.pt", "w").close()
    """
    env = {**fake_gpus("0,1"), "FAKE_NCCL_END_WAITS": 1, "DDPLAUNCH_SHUTDOWN_TIMEOUT": 1}
    result = succeeded(run(*launcher, "--nproc-per-node=2", script(body), env=env))
    assert Path("final.pt").exists()
    assert not re.search("was killed", result.err)
