"""The five failures in docs/troubleshooting.md: each example, in the setting that it is for."""

import re

import pytest
from support.cluster import shell
from support.gpus import REAL_GPU, communicators, contexts, needs_gpu, standin
from support.processes import (
    EXAMPLES,
    SCRIPTS,
    ddplaunch,
    marked,
    run,
    succeeded,
    wait_until,
    write,
)

pytestmark = pytest.mark.local

ON_CPU = {"DDPLAUNCH_DEVICE": "cpu"}


def assert_every_line_was_fed(result):
    fed = re.findall(r"'(.*)' from rank (\d): \[1, (\d+)\] -> \[1, 8\]", succeeded(result).out)
    assert sorted(sender for _, sender, _ in fed) == list("11122")
    assert all(len(text) == int(length) for text, _, length in fed)


@pytest.mark.full
def test_cpu_ranks_feed_one_rank():
    example = EXAMPLES / "cpu_feeds_gpu.py"
    assert_every_line_was_fed(ddplaunch("--devices=0,cpu,cpu", "--device=cpu", example))


@pytest.mark.standin
def test_cpu_ranks_feed_a_gpu_rank():
    example, env = EXAMPLES / "cpu_feeds_gpu.py", standin("0", kernels=True)
    assert_every_line_was_fed(ddplaunch("--devices=0,cpu,cpu", example, env=env))
    assert contexts() == {0: [0]}


@pytest.mark.standin
def test_job_with_gpu_and_cpu_nodes_needs_no_flag(cluster):
    script = """
        import torch, ddplaunch
        ctx = ddplaunch.init()
        alike = ddplaunch.group([0, 1] if ctx.device.type == "cuda" else [2, 3])
        torch.distributed.all_reduce(torch.ones(1).to(ctx.device), group=alike)
        if ctx.rank < 2:
            print(ctx.device, "got", *ddplaunch.recv())
        else:
            ddplaunch.send(torch.arange(ctx.rank), ctx.rank - 2)
    """
    options = "-N1 --gres=gpu:2 : -N1 --ntasks-per-node=2"
    job = cluster.submit(options, shell("ddplaunch", write("t.py", script)), ".", standin(None))
    lines = succeeded(job.finish()).out.splitlines()
    assert {"cuda:0 got tensor([0, 1]) 2", "cuda:1 got tensor([0, 1, 2]) 3"} <= set(lines)
    assert communicators() == {0: ["2 on GPU 0"], 1: ["2 on GPU 1"]}


def on_two_hosts(hosts, first, second, example, numbered=False, env=None):
    """The endpoint is gpu08, which with `numbered` is node 1."""
    flags = "--nproc_per_node=1 --nnodes=2 --rdzv_id=456 --rdzv_backend=c10d".split()
    started = []
    for host in (first, second):
        hosts.write_hosts(host, **{host: "127.0.1.1"})  # as Debian has it
        node_rank = [f"--node_rank={int(host == 'gpu08')}"] * numbered
        command = ["ddplaunch", *flags, *node_rank, "--rdzv_endpoint=gpu08:12345", example]
        started.append(hosts.start(host, *command, env=env))
        wait_until(lambda: len(marked(started[-1].mark)) > 1, "an agent to start its preloader")
    return {
        host: succeeded(each.finish()).out
        for host, each in zip((first, second), started, strict=True)
    }


@pytest.mark.full
@pytest.mark.parametrize("numbered", [False, True])
@pytest.mark.parametrize("order", [("gpu08", "gpu09"), ("gpu09", "gpu08")])
def test_scatter_between_hosts_with_decoy_interfaces(hosts, order, numbered):
    said = on_two_hosts(hosts, *order, EXAMPLES / "scatter_two_hosts.py", numbered)
    first, second = ("gpu09", "gpu08") if numbered else ("gpu08", "gpu09")
    assert re.fullmatch(r"rank 0 got \[0.0, 10.0\] over (eth0|ib0)\n", said[first])
    assert re.fullmatch(r"rank 1 got \[20.0, 30.0\] over (eth0|ib0)\n", said[second])


@pytest.mark.full
def test_wrap_trains_on_two_hosts(hosts):
    said = on_two_hosts(hosts, "gpu08", "gpu09", EXAMPLES / "one_gpu_each.py")
    assert list(said.values()) == [
        f"rank {rank} (local rank 0) on cpu learned y = 3.000 x + 2.000\n" for rank in (0, 1)
    ]


@pytest.mark.standin
def test_scatter_between_hosts_through_nccl(hosts):
    example, env = EXAMPLES / "scatter_two_hosts.py", standin("0", kernels=True)
    said = on_two_hosts(hosts, "gpu09", "gpu08", example, env=env)
    assert said["gpu09"].startswith("rank 1 got [20.0, 30.0] over ")
    assert communicators()[1][0] == "2 on GPU 0"


@pytest.mark.standin
def test_wrap_trains_on_gpu_0_of_both_hosts(hosts):
    example, env = EXAMPLES / "one_gpu_each.py", standin("0", kernels=True)
    assert list(on_two_hosts(hosts, "gpu08", "gpu09", example, env=env).values()) == [
        f"rank {rank} (local rank 0) on cuda:0 learned y = 3.000 x + 2.000\n" for rank in (0, 1)
    ]
    assert communicators() == {0: ["2 on GPU 0"], 1: ["2 on GPU 0"]}


@pytest.mark.standin
def test_barrier_script_runs_unmodified_on_gpus_and_names_the_fix_without(cluster):
    body = shell("ddplaunch", SCRIPTS / "fixed_port_barrier.py")
    # Two jobs on one node, which the script's port would not allow.
    jobs = [cluster.submit("-w gpu08 -n2 --gres=gpu:2", body, ".", standin(None)) for _ in range(2)]
    for job in jobs:
        assert succeeded(job.finish()).out.count("is through") == 2
    assert contexts() == {0: [0, 2], 1: [1, 3]}
    refused = cluster.submit("-N1 -n2", body, ".").finish()
    assert refused.status == 1
    verdict = refused.out.splitlines()[-1]
    assert re.search(r"barrier\.py:9: the script asks for NCCL.*--gpus-per-node=2.*gloo", verdict)


@pytest.mark.full
def test_barrier_example(cluster):
    body = shell("ddplaunch", EXAMPLES / "barrier_one_node.py")
    result = succeeded(cluster.submit("--gpus-per-node=2", body, ".", ON_CPU).finish())
    assert result.out.count("passed the barrier; the sum is 4950") == 2


@pytest.mark.full
def test_each_master_gets_its_own_workers_answer():
    result = succeeded(run("python", EXAMPLES / "master_worker_pairs.py"))
    assert result.out.splitlines() == [
        f"rank {rank} on cpu has {rank % 3 + 1}0.0, by gloo" for rank in range(6)
    ]


@pytest.mark.standin
def test_barrier_example_through_nccl():
    result = succeeded(ddplaunch(EXAMPLES / "barrier_one_node.py", env=standin()))
    assert "rank 1 on cuda:1 passed the barrier; the sum is 4950" in result.out
    assert communicators() == {0: ["2 on GPU 0"], 1: ["2 on GPU 1"]}


@pytest.mark.standin
def test_masters_share_a_gpu_and_each_pair_uses_nccl():
    env = standin("0,1,2,3", kernels=True)
    result = succeeded(run("python", EXAMPLES / "master_worker_pairs.py", env=env))
    assert result.out.splitlines() == [
        f"rank {rank} on cuda:0 has {rank % 3 + 1}0.0, by nccl" for rank in range(6)
    ]
    assert contexts() == {rank: [gpu] for rank, gpu in enumerate([0, 0, 0, 1, 2, 3])}


@needs_gpu
def test_cpu_ranks_feed_a_real_gpu():
    example = EXAMPLES / "cpu_feeds_gpu.py"
    assert_every_line_was_fed(ddplaunch("--devices=0,cpu,cpu", example, env=REAL_GPU))


@needs_gpu
def test_wrap_trains_on_a_real_gpu():
    result = succeeded(ddplaunch(EXAMPLES / "one_gpu_each.py", env=REAL_GPU))
    assert "on cuda:0 learned y = 3.000 x + 2.000" in result.out
