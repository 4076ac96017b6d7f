"""A broken or missing GPU is the node's fault."""

import json
import re
import textwrap
from pathlib import Path

import pytest
from support.cluster import shell
from support.gpus import ECC, standin
from support.meetings import ENDPOINT
from support.processes import ddplaunch, succeeded, write
from support.reports import HOST, report_of, verdict_of

pytestmark = pytest.mark.standin

TOP = """\
import ctypes, os, time, torch, torch.distributed as dist
local, gpu = int(os.environ["LOCAL_RANK"]), ctypes.CDLL("libcuda.so.1")
"""
SUMS = """
    dist.all_reduce(value := torch.ones(1).cuda())
    print("sum", value.item(), "on", os.uname().nodename)
"""
STARTS = {
    "ours": "",
    "init": "import ddplaunch; ddplaunch.init()",
    "own": "dist.init_process_group('nccl')",
    "own, set first": "torch.cuda.set_device(local); dist.init_process_group('nccl')",
}
ANY_START = pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)


def script(*parts):
    return write("t.py", TOP + "".join(map(textwrap.dedent, parts)))


@ANY_START
def test_gpu_that_is_broken_at_the_start_is_named_and_tried_again(start):
    env = standin("2,3", STANDIN_BROKEN="*:3:214")
    result = ddplaunch("--max-restarts=1", "--log-dir=logs", script(start, SUMS), env=env)
    assert verdict_of(result.err) == f"rank 1 on {HOST} could not use GPU 3: {ECC}", result.err
    assert "hint: the node is at fault" in report_of(result.err)
    assert "Install a build" not in result.err
    attempts = json.loads(Path("logs/report.json").read_text())["attempts"]
    assert [each["failure"]["kind"] for each in attempts] == ["device", "device"]


@ANY_START
def test_gpu_that_is_listed_but_missing_is_named(start):
    result = ddplaunch(script(start, SUMS), env=standin("2,3", STANDIN_MISSING="*"))
    assert verdict_of(result.err) == (
        f"rank 1 on {HOST} could not use GPU 3: CUDA error: invalid device ordinal; "
        "torch sees 1 GPU there"
    ), result.err


@pytest.mark.parametrize("then", ["time.sleep(600)", "value.cpu()"], ids=["watchdog", "script"])
def test_gpu_of_the_scripts_choice_that_breaks_later_is_named(then):
    body = f"""
        dist.init_process_group("nccl", device_id=torch.device("cuda", 2 * local))
        value = torch.ones(4).cuda()
        for _ in range(10): dist.all_reduce(value); value.cpu(); time.sleep(0.1)
        if local: gpu.standin_slow_kernel(2000)
        dist.all_reduce(value)
        if local: gpu.standin_break(214)
        {then}
    """
    result = ddplaunch("--nproc-per-node=2", script(body), env=standin("0,1,2,3"))
    assert verdict_of(result.err) == f"rank 1 on {HOST} could not use GPU 2: {ECC}", result.err


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("torch.cuda.set_device(9)", "invalid device ordinal"),
        ("gpu.standin_break(700); torch.ones(1).cuda()", "illegal memory access"),
        (f"raise ValueError('bad')  # {ECC}", "ValueError: bad"),
    ],
    ids=["no such GPU", "illegal access", "words in the source"],
)
def test_scripts_own_mistake_is_not_the_nodes_fault(mistake, words):
    result = ddplaunch(script(mistake), env=standin("0"))
    assert re.match(f"rank 0 on {HOST} raised .*{words}", verdict_of(result.err)), result.err


def test_spare_with_a_broken_gpu_is_passed_over_and_the_next_one_takes_over(hosts):
    body = """
        dist.init_process_group("nccl")
        while not os.path.exists("go"): time.sleep(0.05)
        if os.uname().nodename == "gpu09": gpu.standin_break(220)
    """
    line = ["ddplaunch", *ENDPOINT, "--nnodes=4", "--spare-nodes=2", script(body, SUMS)]
    env = standin("1", STANDIN_BROKEN="gpu10:1:214")
    lead, *others = (
        hosts.start(host, line[0], f"--node-rank={number}", *line[1:], env=env)
        for number, host in enumerate(hosts.nodes)
    )
    lead.wait_for(f"gpu10 cannot be a spare: it could not use GPU 1: {ECC}; 1 spare left")
    write("go", "")
    log = succeeded(lead.finish()).err
    assert "rank 1 on gpu09 could not use GPU 1: CUDA error: uncorrectable NVLink error" in log
    assert "gpu09 has a faulty GPU; gpu11 takes over" in log
    assert [succeeded(each.finish()).out for each in others] == ["", "", "sum 2.0 on gpu11\n"]


def test_job_is_requeued_without_the_node_whose_gpu_is_missing(cluster):
    line = shell("exec", "ddplaunch", "--requeue-on=lost-node", script(SUMS))
    env = standin(None, STANDIN_GPUS=1, STANDIN_MISSING="gpu09")
    job = cluster.submit("-N2 --gpus-per-node=1 --requeue", line, ".", env)
    log = succeeded(job.finish()).out
    assert "failed: rank 1 on gpu09 could not use GPU 0: " in log
    assert (job.field("ExcNodeList"), "sum 2.0 on gpu10" in log) == ("gpu09", True)
