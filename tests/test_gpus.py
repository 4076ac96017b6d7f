"""The plan for the GPUs, as ranks meet it."""

import re

import pytest
from support.cluster import shell
from support.gpus import REAL_GPU, communicators, contexts, needs_gpu, standin
from support.processes import EXAMPLES, ddplaunch, succeeded, write
from support.ranks import WHERE, ranks_seen

pytestmark = pytest.mark.local

SUMS = """
    import torch, torch.distributed as dist
    dist.all_reduce(one := torch.ones(1).cuda())
    print(dist.get_backend(), one.device, one.item())
"""
FOR_TORCHRUN = """
    import os, torch, torch.distributed as dist
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    dist.barrier()
    dist.destroy_process_group()
"""


def lines(result):
    return sorted(succeeded(result).out.splitlines())


@pytest.mark.standin
def test_each_gpu_gets_a_rank_which_uses_no_other():
    result = ddplaunch(write("t.py", SUMS), env=standin("GPU-3,GPU-1"))
    assert lines(result) == ["nccl cuda:0 2.0", "nccl cuda:1 2.0"]
    assert "2 ranks on 1 node, backend nccl" in result.err
    assert contexts() == {0: [3], 1: [1]}


@pytest.mark.standin
def test_gpus_with_no_device_file_and_no_variable_are_found():
    result = ddplaunch(write("t.py", SUMS), env=standin(None, STANDIN_GPUS=2))
    assert lines(result) == ["nccl cuda:0 2.0", "nccl cuda:1 2.0"]


@pytest.mark.standin
def test_mig_instances_are_shown_one_to_each_rank_and_use_gloo():
    assert (
        lines(ddplaunch(write("t.py", SUMS), env=standin("MIG-2,MIG-3"))) == ["gloo cuda:0 2.0"] * 2
    )
    assert contexts() == {0: [2], 1: [3]}


@pytest.mark.standin
def test_local_rank_is_a_valid_device_when_each_task_sees_only_its_own(cluster):
    body = shell("srun", "ddplaunch", write("t.py", FOR_TORCHRUN))
    succeeded(cluster.submit("-N1 -n2 --gpus-per-task=1", body, ".", standin(None)).finish())
    assert contexts() == {0: [0], 1: [1]}


@pytest.mark.standin
def test_barrier_takes_the_ranks_own_gpu_where_ranks_are_dealt_round_the_nodes(cluster):
    body = shell("srun", "-m", "cyclic", "ddplaunch", write("t.py", FOR_TORCHRUN))
    options = "-N2 --ntasks-per-node=2 --gpus-per-node=2"
    succeeded(cluster.submit(options, body, ".", standin(None)).finish())
    assert communicators() == {rank: [f"4 on GPU {rank // 2}"] for rank in range(4)}


@pytest.mark.parametrize(
    ("flags", "visible", "message"),
    [
        (["--nproc-per-node=3"], "0,1", r"3 ranks on 2 GPUs.*--device cpu\.$"),
        (["--backend=nccl"], "", r"--backend=nccl needs a GPU.*--backend gloo\.$"),
        (["--device=cuda"], "", r"has no GPU.*--device cpu\.$"),
        (["--devices=0,2"], "0,1", r"names GPU 2, but \S+ has 2 GPUs"),
        (["--devices=0,0", "--backend=nccl"], "0", r"ranks share a GPU.*--backend gloo\.$"),
        ([], "7", r"cannot use its GPU on \S+: .* without CUDA\. .*--device cpu"),
    ],
)
def test_impossible_devices_are_refused_before_the_script_runs(flags, visible, message):
    result = ddplaunch(
        *flags, write("t.py", "import torch; print('ran')"), env={"CUDA_VISIBLE_DEVICES": visible}
    )
    assert (result.status, result.out) == (1, "")
    assert re.search(message, result.err.splitlines()[-1])
    assert "Traceback" not in result.err


@needs_gpu
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_real_gpu_runs_nccl(start):
    (rank,) = ranks_seen(ddplaunch("--start", start, WHERE, env=REAL_GPU))
    assert (rank["device"], rank["backend"]) == ("cuda:0", "nccl")


@needs_gpu
def test_real_gpu_shared_by_two_ranks_trains_over_gloo():
    result = succeeded(
        ddplaunch("--devices=0,0", EXAMPLES / "train.py", "--steps=30", env=REAL_GPU)
    )
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.out)]
    assert losses[-1] < 0.7 * losses[0]
    assert "backend gloo (ranks share a GPU" in result.err
