"""Scripts written for other launchers run unchanged, with their own backend and timeout."""

import re

import pytest
import torch
from support.cluster import shell
from support.processes import ddplaunch, run, succeeded, write
from support.ranks import WHERE, column, ranks_seen

pytestmark = pytest.mark.local

TWO = "--nproc-per-node=2"
TORCHRUN = ["torchrun", "--standalone", "--local-addr=127.0.0.1", TWO]
SHOW_GROUP = """
    total = torch.ones(1)
    dist.all_reduce(total)
    timeout = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout
    print(dist.get_backend(), timeout.seconds, total.item())
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "guard"), [([], "if not dist.is_initialized():"), (["--init=always"], "if True:")]
)
def test_script_for_torchrun_keeps_its_backend_and_timeout(flags, guard):
    script = f"""
    import datetime, torch, torch.distributed as dist
    {guard}
        dist.init_process_group("cpu:gloo", timeout=datetime.timedelta(seconds=77))
    """
    result = succeeded(ddplaunch(TWO, "--timeout=99", *flags, write("t.py", script + SHOW_GROUP)))
    assert result.out == "cpu:gloo 77 2.0\n" * 2


def test_group_is_ready_for_a_script_that_starts_none_and_rank_0_may_finish_first():
    script = """
    import os, psutil, torch, torch.distributed as dist
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    store = dist.distributed_c10d._get_default_store()
    """
    end = """
    if dist.get_rank() == 1:
        psutil.wait_procs([psutil.Process(pids[0])] if psutil.pid_exists(pids[0]) else [])
        print("the store outlives rank 0:", store.add("n", 1))
    """
    result = succeeded(ddplaunch(TWO, "--timeout=99", write("t.py", script + SHOW_GROUP + end)))
    assert result.out == "gloo 99 2.0\n" * 2 + "the store outlives rank 0: 1\n"


@pytest.mark.core
def test_group_can_be_destroyed_and_started_again():
    script = """
    import torch, torch.distributed as dist
    for _ in range(3):
        dist.init_process_group("gloo", init_method="tcp://127.0.0.1:1")
        dist.destroy_process_group()
    dist.init_process_group("gloo", init_method=f"file://{__file__}.store",
                            rank=int(__import__("os").environ["RANK"]), world_size=2)
    """
    assert (
        succeeded(ddplaunch(TWO, write("t.py", script + SHOW_GROUP))).out == "gloo 1800 2.0\n" * 2
    )


def test_script_that_reads_slurms_variables_and_sets_its_own_port(cluster):
    script = """
    import os, torch, torch.distributed as dist
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")
    rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    dist.init_process_group("gloo", rank=rank, world_size=size)
    """
    body = shell("ddplaunch", "--quiet", TWO, write("t.py", script + SHOW_GROUP))
    assert succeeded(cluster.submit("-N2", body, ".").finish()).out == "gloo 1800 4.0\n" * 4


def test_rank_that_is_taken_twice_is_refused():
    script = "import torch.distributed as d; d.init_process_group('gloo', rank=0, world_size=2)"
    result = ddplaunch(TWO, write("t.py", script))
    assert result.status == 1
    assert re.search(r"stopped at t.py:1: .*given rank=0, which is not free", result.err)


def test_group_of_another_size_gets_one_warning():
    script = """
    import os, torch.distributed as dist
    dist.init_process_group("gloo", "tcp://127.0.0.1:0", rank=0, world_size=1)
    """
    result = succeeded(ddplaunch(TWO, write("t.py", script)))
    assert result.err.count("starts a group of 1, but the job has 2 ranks") == 1


def test_slurms_variables_can_be_kept(cluster):
    body = "ddplaunch --quiet --nproc-per-node=2 {} --no-python printenv SLURM_PROCID"
    both = f"{body.format('')} | sort; {body.format('--slurm-variables=keep')}"
    assert succeeded(cluster.submit("-N1", f"({both}) 2>&-", ".").finish()).out == "0\n1\n0\n0\n"


def test_copies_never_train_alone_in_silence():
    script = "import torch.distributed as dist\ndef unused(): dist.init_process_group()"
    result = succeeded(ddplaunch(TWO, write("t.py", script)))
    assert len(re.findall(r"t.py:2\), but none has started.*--init always", result.err)) == 1


SPAWNS = """
    import sys, torch, torch.distributed as dist, torch.multiprocessing as mp
    from torch.distributed import rpc
    def work(rank):
        if sys.argv[2] == "rpc":
            rpc.init_rpc(f"w{rank}", rank=rank, world_size=2)
            rpc.shutdown()
        else:
            dist.init_process_group("gloo", rank=rank, world_size=2)
            dist.barrier()
        print("worker", flush=True)
    if __name__ == "__main__":
        mp.start_processes(work, nprocs=2, start_method=sys.argv[1])
"""


@pytest.mark.soak
@pytest.mark.parametrize("how", [("fork", "group"), ("spawn", "rpc")], ids="-".join)
def test_script_that_spawns_its_own_ranks_is_told_flags_that_work(how):
    refused = ddplaunch(TWO, write("t.py", SPAWNS), *how)
    assert refused.status == 1
    flags = re.search(r"launch it with (.*)\.\n", refused.err)[1].split()
    assert succeeded(ddplaunch(*flags, "t.py", *how)).out.count("worker") == 2


@pytest.mark.core
@pytest.mark.full
@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch has FSDP on GPUs only")
def test_fsdp_with_a_device_mesh():
    script = """
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    model = fully_shard(torch.nn.Linear(4, 6), mesh=init_device_mesh("cpu", (2,)))
    model(torch.ones(4)).sum().backward()
    print(tuple(model.weight.to_local().shape), model.weight.grad.full_tensor().sum().item())
    """
    assert succeeded(ddplaunch(TWO, write("t.py", script))).out == "(3, 4) 24.0\n" * 2


@pytest.mark.soak
@pytest.mark.parametrize("name", ["test_script", "test_ops", "test_sync"])
def test_accelerates_own_scripts_pass_on_two_nodes(cluster, name):
    body = shell("ddplaunch", "-m", f"accelerate.test_utils.scripts.{name}")
    result = succeeded(cluster.submit("-N2", body, ".").finish())
    assert "2 ranks on 2 nodes" in result.out
    assert "copies run alone" not in result.out
    assert name != "test_script" or "Num processes: 2" in result.out


@pytest.mark.framework
def test_lightning_trains_on_two_nodes(cluster):
    script = """
    import lightning, torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)
        def training_step(self, batch): return self.layer(batch).square().mean()
        def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.01)

    trainer = lightning.Trainer(
        accelerator="cpu", strategy="ddp", devices=2, num_nodes=2, max_epochs=1, barebones=True
    )
    trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.arange(8.0)[:, None]))
    place = trainer.global_rank, trainer.node_rank, trainer.is_global_zero, trainer.global_step
    print("trained", *place, model.layer.weight.item())
    """
    body = shell("ddplaunch", write("t.py", script))
    result = succeeded(cluster.submit("-N2 --ntasks-per-node=2", body, ".").finish())
    lines = sorted(
        line.split()[1:] for line in result.out.splitlines() if line.startswith("trained")
    )
    assert [" ".join(line[:4]) for line in lines] == [
        *("0 0 True 2", "1 0 False 2", "2 1 False 2", "3 1 False 2")
    ]
    assert len({line[4] for line in lines}) == 1


@pytest.mark.core
@pytest.mark.full
def test_under_torchrun_we_take_the_ranks_and_the_store_that_are_given():
    ranks = ranks_seen(run(*TORCHRUN, WHERE))
    assert column(ranks, "local_rank") == [0, 1]
    script = write("t.py", "\n    import torch, torch.distributed as dist" + SHOW_GROUP)
    result = succeeded(run(*TORCHRUN, "-m", "ddplaunch", "--timeout=99", script))
    assert result.out.count("99") == 2


def test_init_under_plain_python_is_a_world_of_one_and_idempotent():
    script = """
    import subprocess, torch, torch.distributed as dist
    from ddplaunch import init
    with init(timeout=55) as ctx:
        assert init() is ctx and ctx.is_main and not ctx.should_stop()
        ctx.store.set("key", "value")
        print(ctx.rank, ctx.world_size, ctx.device, ctx.backend, ctx.store.get("key"), flush=True)
    assert not dist.is_initialized()
    subprocess.run("ddplaunch --nproc-per-node 2 --no-python printenv WORLD_SIZE".split())
    """
    assert succeeded(run("python", write("t.py", script))).out == "0 1 cpu gloo b'value'\n2\n2\n"


def test_main_first_lets_the_others_in_only_after_rank_0():
    script = """
    import os, time, ddplaunch
    ctx = ddplaunch.init()
    for name in "ab":
        with ctx.main_first():
            if ctx.is_main:
                time.sleep(0.3)
                open(name, "w").close()
            print(os.path.exists(name))
    """
    assert succeeded(ddplaunch("--nproc-per-node=3", write("t.py", script))).out == "True\n" * 6


def test_init_process_group_takes_torchs_own_defaults_spelled_out():
    script = """
        import inspect, torch.distributed as dist
        parameters = inspect.signature(dist.init_process_group).parameters.values()
        dist.init_process_group(**{each.name: each.default for each in parameters})
        print(dist.get_world_size())
    """
    assert succeeded(ddplaunch("--nproc-per-node=2", write("t.py", script))).out == "2\n2\n"
