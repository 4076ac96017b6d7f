"""Devices as a rank meets them. CUDA is faked, except in the tests marked `gpu`."""

import re

import pytest
from support.cluster import shell
from support.gpus import FAKE_CUDA, REAL_GPU, cuda_calls, fake_gpus, needs_gpu
from support.processes import EXAMPLES, ddplaunch, succeeded, write
from support.ranks import WHERE, ranks_seen

pytestmark = pytest.mark.local

FOR_TORCHRUN = """
    import os, torch, torch.distributed as dist
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
"""


def test_each_gpu_gets_a_rank_whose_device_is_set_before_nccl_starts():
    result = succeeded(ddplaunch(write("t.py", "import torch"), env=fake_gpus("GPU-aa,GPU-bb")))
    assert "2 ranks on 1 node, backend nccl" in result.err
    for rank in (0, 1):
        assert cuda_calls(rank) == [f"set_device {rank} of GPU-aa,GPU-bb", "group nccl world"]


def test_mig_instances_are_shown_one_to_each_rank_and_use_gloo():
    succeeded(ddplaunch(write("t.py", "import torch"), env=fake_gpus("MIG-aa,MIG-bb")))
    assert cuda_calls(1) == ["set_device 0 of MIG-bb", "group gloo world"]


def test_local_rank_is_a_valid_device_when_each_task_sees_only_its_own(cluster):
    body = shell("srun", "ddplaunch", write("t.py", FOR_TORCHRUN))
    succeeded(cluster.submit("-N1 -n2 --gpus-per-task=1", body, ".", FAKE_CUDA).finish())
    for rank in (0, 1):
        assert cuda_calls(rank)[:2] == [f"set_device 0 of {rank}", "group nccl world"]


def test_script_that_hides_the_other_gpus_itself_gets_the_one_that_is_left():
    script = """
        import os, torch.distributed as dist
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_RANK"]
        dist.init_process_group("nccl")
    """
    succeeded(ddplaunch(write("t.py", script), env=fake_gpus("0,1")))
    assert cuda_calls(1)[:2] == ["set_device 0 of 1", "group nccl world"]


def test_gpu_that_is_listed_but_missing_is_not_replaced_by_a_neighbours():
    result = ddplaunch(
        write("t.py", "import torch; print('ran')"), env={**fake_gpus("0,1"), "FAKE_CUDA_GPUS": 1}
    )
    assert (result.status, result.out) == (1, "")
    assert re.search(r"rank 1 on .* torch sees 1 GPUs", result.err.splitlines()[-1])


def test_rank_that_cannot_start_cuda_after_a_fork_starts_afresh():
    env = {**fake_gpus("0"), "FAKE_CUDA_RUINED": 1}
    result = succeeded(ddplaunch(write("t.py", "import torch; print('ran')"), env=env))
    assert result.out == "ran\n"
    assert cuda_calls(0) == ["set_device 0 of 0", "group nccl world"]


@pytest.mark.parametrize(
    ("flags", "visible", "message"),
    [
        (["--nproc-per-node=3"], "0,1", r"3 ranks on 2 GPUs.*--device cpu\.$"),
        (["--backend=nccl"], "", r"--backend=nccl needs a GPU.*--backend gloo\.$"),
        (["--device=cuda"], "", r"has no GPU.*--device cpu\.$"),
        (["--devices=0,2"], "0,1", r"names GPU 2, but \S+ has 2 GPUs"),
        (["--devices=0,0", "--backend=nccl"], "0", r"ranks share a GPU.*--backend gloo\.$"),
        ([], "7", r"was given a GPU on \S+, but .*--device cpu"),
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
