"""Two nodes that share this machine's one GPU. NCCL takes them for two hosts by NCCL_HOSTID.

The same jobs run on the CPU, which checks the tests themselves. None needs Slurm or a download.
"""

import socket

import pytest
from support.gpus import GPU_MARKS, REAL_GPU, needs_gpu
from support.processes import Running, write
from support.reports import verdict_of

pytestmark = pytest.mark.local

TRAIN = """
    import sys, time, torch, ddplaunch
    ctx, fault = ddplaunch.init(), sys.argv[1]
    torch.manual_seed(0)
    model = ctx.wrap(torch.nn.Linear(8, 1))
    forward = torch.compile(model) if fault == "compile" else model
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.05), []
    for step in range(30):
        if (step, ctx.rank, ctx.restart_count) == (5, 1, 0):
            if fault == "raise": raise ValueError("bad batch")
            if fault == "hang": time.sleep(600)
            if fault == "memory": torch.empty(1 << 45, device=ctx.device)
        optimizer.zero_grad()
        loss = forward(torch.ones(4, 8, device=ctx.device)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(ctx.backend, ctx.restart_count, losses[-1] < losses[0] / 10)
"""
ON_BOTH = pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=GPU_MARKS)])


def two_nodes(backend, fault, *flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = f"--rdzv-endpoint=127.0.0.1:{probe.getsockname()[1]}"
    line = ["ddplaunch", "--nnodes=2", endpoint, "--interface=lo", "--start=fork", *flags]
    script, env = write("t.py", TRAIN), REAL_GPU if backend == "nccl" else {}
    nodes = [
        Running([*line, f"--node-rank={n}", script, fault], env={**env, "NCCL_HOSTID": f"node{n}"})
        for n in (0, 1)
    ]
    first, second = (node.finish() for node in nodes)
    assert first.status == second.status, first.err + second.err
    return first


@pytest.mark.full
@ON_BOTH
def test_training_and_a_restart(backend):
    result = two_nodes(backend, "raise", "--max-restarts=1")
    assert (result.status, result.out) == (0, f"{backend} 1 True\n"), result.err


@pytest.mark.full
@ON_BOTH
@pytest.mark.parametrize(("fault", "words"), [("raise", "raised ValueError"), ("hang", "held up")])
def test_fault_is_blamed_on_its_rank(backend, fault, words):
    result = two_nodes(backend, fault, "--timeout=20" if backend == "nccl" else "--timeout=6")
    assert verdict_of(result.err).startswith("rank 1 on "), result.err
    assert words in verdict_of(result.err)


@needs_gpu
def test_out_of_memory_gets_its_hint():
    result = two_nodes("nccl", "memory")
    assert verdict_of(result.err).startswith("rank 1 on "), result.err
    assert "hint: the GPU's memory ran out" in result.err


@needs_gpu
@pytest.mark.parametrize("way", ["plain", "compile"])
def test_training_after_the_fork(way):
    result = two_nodes("nccl", way)
    assert (result.status, result.out) == (0, "nccl 0 True\n"), result.err
