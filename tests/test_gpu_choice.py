"""The script's choice of GPU wins, however and whenever it makes it."""

import textwrap
from pathlib import Path

import pytest
from support.gpus import HAS_NCCL2, communicators, contexts, logged, standin
from support.processes import ddplaunch, run, succeeded, write

pytestmark = pytest.mark.standin

TORCHRUN = ("torchrun", "--standalone", "--local-addr=127.0.0.1")
TWO, FOUR_GPUS = "--nproc-per-node=2", "0,1,2,3"
TOP = """\
import os, torch, torch.distributed as dist
local = int(os.environ["LOCAL_RANK"])
def total(device="cuda"):
    global one  # Old releases can hang if Gloo's thread is the last to hold a tensor.
    dist.all_reduce(one := torch.ones(1).to(device))
    print(f"{local} {one.device} {one.item()}\\n", end="")
"""
END = "\ndist.destroy_process_group()"

# Each of these works under torchrun. A case's value is its script, and the GPUs of ranks 0 and 1.
WORKING = {
    "as nanoGPT does": (
        "torch.cuda.is_bf16_supported(); dist.init_process_group('nccl')\n"
        "torch.cuda.set_device(local); total(); dist.barrier()",
        [0, 1],
    ),
    "device_id": (
        "dist.init_process_group('nccl', device_id=torch.device('cuda', 2 * local))\n"
        "torch.cuda.set_device(2 * local); dist.barrier(); total()",
        [0, 2],
    ),
    "device_id alone": (
        "dist.init_process_group('nccl', device_id=(gpu := torch.device('cuda', 3 - local)))\n"
        "dist.barrier(); total(gpu)",
        [3, 2],
    ),
    "reversed, under Gloo": (
        "torch.cuda.set_device(1 - local); dist.init_process_group('gloo'); total()",
        [1, 0],
    ),
    "hides the others": (
        "os.environ['CUDA_VISIBLE_DEVICES'] = str(3 - local)\n"
        "dist.init_process_group('nccl'); total()",
        [3, 2],
    ),
    "hides the others after a Gloo group": (
        "dist.init_process_group('gloo'); os.environ['CUDA_VISIBLE_DEVICES'] = str(3 - local)\n"
        "total()",
        [3, 2],
    ),
    "uses no GPU": ("dist.init_process_group('gloo'); total('cpu')", []),
}
if not HAS_NCCL2:  # That binds a group to the GPU of LOCAL_RANK, so these fail under torchrun.
    WORKING |= {
        "after the group": (
            "dist.init_process_group('nccl'); torch.cuda.set_device(3 - local); total()",
            [3, 2],
        ),
        "reversed": (
            "torch.cuda.set_device(1 - local); dist.init_process_group('nccl'); total()",
            [1, 0],
        ),
        "by each tensor": ("dist.init_process_group('nccl'); total(f'cuda:{3 - local}')", [3, 2]),
        "shows itself two": (
            "os.environ['CUDA_VISIBLE_DEVICES'] = ['0,1', '2,3'][local]\n"
            "dist.init_process_group('nccl'); total()",
            [0, 2],
        ),
    }


def script(body):
    return write("t.py", TOP + textwrap.dedent(body))


def observed(*command, env):
    """Return the output, the contexts and the number of collectives of each rank."""
    Path("gpu.log").unlink(missing_ok=True)
    lines = sorted(succeeded(run(*command, env=env)).out.splitlines())
    return lines, contexts(), {rank: len(all) for rank, all in logged("(collective)").items()}


@pytest.mark.parametrize("case", WORKING)
def test_ranks_use_the_gpus_and_the_collectives_that_they_use_under_torchrun(case):
    body, gpus = WORKING[case]
    path, env = script(body + END), standin(FOUR_GPUS, OMP_NUM_THREADS=1)
    lines, used, collectives = observed(*TORCHRUN, TWO, path, env=env)
    ours = observed("ddplaunch", TWO, path, env=env)
    assert (ours[0], ours[2], ours[1].keys()) == (lines, collectives, used.keys())
    for rank, gpu in enumerate(gpus):
        # torch leaves a context on the current GPU too. If the script sets none, that is ours.
        allowed = {gpu, rank} if case == "by each tensor" else set(used[rank])
        assert gpu in ours[1][rank]
        assert set(ours[1][rank]) <= allowed


@pytest.mark.parametrize(
    ("body", "gpus"),
    [
        ("dist.init_process_group('nccl')", [0, 1]),
        ("torch.cuda.is_bf16_supported(); dist.init_process_group('nccl')", [0, 1]),
        ("dist.init_process_group('nccl', device_id=torch.device('cuda', 2 + local))", [2, 3]),
        ("torch.cuda.set_device(3 - local)", [3, 2]),
        ("import ddplaunch; torch.cuda.set_device(1 - local); ddplaunch.init()", [1, 0]),
    ],
    ids=["none", "started CUDA", "device_id", "in our group", "before init"],
)
def test_script_that_leaves_some_of_it_to_us_gets_one_gpu_for_each_rank(body, gpus):
    succeeded(ddplaunch(TWO, script(f"{body}\ntotal(); dist.barrier()"), env=standin(FOUR_GPUS)))
    assert contexts() == {rank: [gpu] for rank, gpu in enumerate(gpus)}


def test_gpu_that_is_chosen_after_init_carries_the_group_and_what_arrives():
    body = """
        import ddplaunch
        ddplaunch.init(); torch.cuda.set_device(2 + local); total()
        ddplaunch.send(torch.ones(1).cuda(), 1) if local == 0 else print(ddplaunch.recv()[0].device)
    """
    result = succeeded(ddplaunch(TWO, script(body), env=standin(FOUR_GPUS)))
    assert sorted(result.out.splitlines()) == ["0 cuda:2 2.0", "1 cuda:3 2.0", "cuda:3"]
    assert communicators() == {0: ["2 on GPU 2"], 1: ["2 on GPU 3"]}


def test_init_under_torchrun_starts_its_group_on_the_planned_gpus():
    body = """
        import ddplaunch
        ctx = ddplaunch.init(); dist.barrier(); total(ctx.device)
        dist.all_reduce(torch.ones(1).cuda(), group=ddplaunch.group([0, 1]))
    """
    lines, gpus, _ = observed(*TORCHRUN, TWO, script(body), env=standin(DDPLAUNCH_DEVICES="1,0"))
    assert (lines, gpus) == (["0 cuda:1 2.0", "1 cuda:0 2.0"], {0: [1], 1: [0]})


def test_init_keeps_the_gpu_of_a_group_that_the_script_has_started():
    body = """
        import ddplaunch
        dist.init_process_group("nccl", device_id=torch.device("cuda", 1 - local))
        total(ddplaunch.init().device)
    """
    env = standin(TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1)  # Rank 0 then hosts the store.
    assert observed(*TORCHRUN, TWO, script(body), env=env)[1] == {0: [1], 1: [0]}


def test_device_mesh_can_be_laid_over_our_group():
    body = """
        import ddplaunch
        from torch.distributed.device_mesh import init_device_mesh
        ddplaunch.init()
        mesh = init_device_mesh("cuda", (1, 2))
        dist.all_reduce(one := torch.ones(1).cuda(), group=mesh.get_group(1))
        print(one.item())
    """
    assert succeeded(ddplaunch(script(body), env=standin())).out == "2.0\n2.0\n"
    assert contexts() == {0: [0], 1: [1]}


def test_variables_that_are_set_after_our_group_has_started_count_or_get_a_warning():
    body = """
        os.environ.update(NCCL_DEBUG="WARN", CUDA_LAUNCH_BLOCKING="1", TORCH_NCCL_BLOCKING_WAIT="0")
        total()
    """
    result = succeeded(ddplaunch(script(body), env=standin()))
    assert logged(r"communicator .* NCCL_DEBUG=(.*)") == {0: ["WARN"], 1: ["WARN"]}
    has_counted = logged(r"driver with CUDA_LAUNCH_BLOCKING=(.*)")[0] == ["1"]
    assert has_counted == HAS_NCCL2
    warned = [line.split()[5] for line in result.err.splitlines() if "warning: the script" in line]
    lost = [] if has_counted else ["CUDA_LAUNCH_BLOCKING"]
    assert sorted(warned) == [*lost, "TORCH_NCCL_BLOCKING_WAIT"]


@pytest.mark.skipif(not HAS_NCCL2, reason="the older backend starts the driver with the group")
def test_script_may_hide_gpus_after_our_group_has_started():
    body = "os.environ['CUDA_VISIBLE_DEVICES'] = str(3 - local); total()"
    result = succeeded(ddplaunch(TWO, script(body), env=standin(FOUR_GPUS)))
    assert (contexts(), "warning" in result.err) == ({0: [3], 1: [2]}, False)
