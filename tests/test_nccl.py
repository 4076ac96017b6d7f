"""When a rank hangs or fails under NCCL, the report names it, and not those that wait for it."""

import re
import textwrap
from pathlib import Path

import pytest
from support.gpus import HAS_NCCL2, standin
from support.meetings import ENDPOINT
from support.processes import ddplaunch, run, succeeded, write
from support.reports import HOST, report_of, verdict_of

pytestmark = pytest.mark.standin

TOP = """\
import os, sys, time, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
"""
HANGS = """
    dist.init_process_group({backend!r})
    value = torch.ones(4).cuda()
    for step in range(10):
        if step == {step} and rank == {rank}:
            time.sleep(600)
        dist.all_reduce(value)
        if rank == 2:
            value.cpu()
        value.cpu()
        time.sleep(0.1)
"""
LIMITS = pytest.mark.parametrize("limit", ["--timeout=8", "--stall-timeout=4"])


def script(body):
    return write("t.py", TOP + textwrap.dedent(body).lstrip("\n"))


def assert_held_up_by(rank, result):
    assert result.status != 0
    assert verdict_of(result.err).startswith(f"rank {rank} on {HOST} held up the"), result.err


@LIMITS
@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_rank_that_stops_is_named_though_the_others_wait_at_any_line(limit, backend):
    path = script(HANGS.format(backend=backend, step=5, rank=1))
    result = ddplaunch(limit, path, env=standin("0,1,2"))
    assert_held_up_by(1, result)
    assert f"rank 1 on {HOST} is at t.py:7" in report_of(result.err)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("start", ["dist.init_process_group('nccl')", ""], ids=["own", "ours"])
def test_rank_that_misses_the_first_collective_is_named(start, rank):
    body = f"""
        {start}
        if rank == {rank}: time.sleep(600)
        dist.all_reduce(value := torch.ones(1).cuda()); value.cpu()
    """
    assert_held_up_by(rank, ddplaunch("--timeout=8", script(body), env=standin()))


@LIMITS
def test_stage_that_sends_nothing_is_named(limit):
    body = """
        dist.init_process_group("nccl")
        dist.all_reduce(value := torch.ones(4).cuda())
        for step in range(10):
            (dist.send if rank else dist.recv)(value, 1 - rank)
            time.sleep(600) if (step, rank) == (5, 1) else value.cpu()
    """
    assert_held_up_by(1, ddplaunch(limit, script(body), env=standin()))


def test_timeout_is_reported_before_torch_aborts_and_counts_as_a_hang():
    path = script(HANGS.format(backend="nccl", step=5, rank=1))
    # torch would wait so long before it aborts.
    env = standin(TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=3_600_000 if HAS_NCCL2 else None)
    assert_held_up_by(1, ddplaunch("--timeout=8", "--log-dir=logs", path, env=env))
    assert '"kind": "hang"' in Path("logs/report.json").read_text()


def test_script_that_ends_before_the_announced_abort_is_no_success():
    body = """
        dist.init_process_group("nccl")
        dist.all_reduce(value := torch.ones(1).cuda()); value.cpu()
        if rank == 1: time.sleep(600)
        dist.all_reduce(value); value.cpu()
    """
    assert_held_up_by(1, ddplaunch("--timeout=8", "--watch=off", script(body), env=standin()))


def test_words_of_another_processs_abort_end_nothing():
    body = """
        dist.all_reduce(value := torch.ones(1).cuda()); value.cpu()
        for when in (time.strftime("%-m%d %H:%M:%S"), "0000 00:00:00"):
            print(f"[E{when} x.cpp:1] Aborting process on rank 0 due to timeout", file=sys.stderr)
        for _ in range(20): dist.all_reduce(value); time.sleep(0.1)
    """
    succeeded(ddplaunch(script(body), env=standin()))


def test_rank_that_leaves_early_on_another_host_is_named(hosts):
    body = """
        dist.init_process_group("nccl")
        dist.all_reduce(value := torch.ones(1).cuda()); value.cpu()
        if rank == 1: os._exit(0)
        dist.all_reduce(value); time.sleep(600)
    """
    line = ["ddplaunch", *ENDPOINT, "--nnodes=2", script(body)]
    first, second = (hosts.start(host, *line, env=standin("0")) for host in ("gpu08", "gpu09"))
    assert verdict_of(first.finish().err).startswith("rank 1 on gpu09 finished early")
    assert second.finish().status != 0


def test_restart_follows_an_error_with_no_warning_for_the_rank_that_reported_it():
    body = """
        import torch.optim
        dist.init_process_group("nccl")
        value = torch.ones(4).cuda()
        for step in range(10):
            if (step, rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (5, 1, "0"):
                raise ValueError("shard 7 is empty")
            dist.all_reduce(value); value.cpu()
        print("done")
    """
    result = succeeded(ddplaunch("--max-restarts=1", script(body), env=standin()))
    assert result.out == "done\ndone\n"
    assert f"failed: rank 1 on {HOST} raised ValueError: shard 7 is empty" in result.err
    assert "ddplaunch: warning" not in result.err


@pytest.mark.parametrize(
    "launcher", [["ddplaunch"], ["torchrun", "--standalone"]], ids=lambda words: words[0]
)
def test_teardown_that_waits_for_a_peer_at_work_fails_nobody(launcher):
    body = """
        import ddplaunch
        ddplaunch.init(); dist.barrier()
        if rank == 0: time.sleep(4); open("final.pt", "w").close()
    """
    env = standin(DDPLAUNCH_SHUTDOWN_TIMEOUT=1)
    result = succeeded(run(*launcher, "--nproc-per-node=2", script(body), env=env))
    assert Path("final.pt").exists()
    assert not re.search("was killed", result.err)
