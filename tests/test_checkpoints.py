"""save_checkpoint and load_checkpoint, and the example for sharded state."""

import argparse
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from support.gpus import REAL_GPU, needs_gpu
from support.processes import EXAMPLES, Running, ddplaunch, run, succeeded, write

from ddplaunch import LaunchError, load_checkpoint, save_checkpoint

pytestmark = pytest.mark.local


def test_newest_two_are_kept_as_plain_torch_files_and_other_files_are_left():
    assert load_checkpoint("new/folder") is None
    write("new/folder/checkpoint-7.pt", "the user's")
    for step in range(11):
        save_checkpoint({"step": step, "weights": torch.full([3], step)}, Path("new/folder"))
    names = ["checkpoint-00000010.pt", "checkpoint-00000011.pt", "checkpoint-7.pt"]
    assert sorted(os.listdir("new/folder")) == [".ddplaunch-owner", *names]
    assert torch.load(f"new/folder/{names[0]}", weights_only=True)["step"] == 9
    assert load_checkpoint("new/folder")["weights"].tolist() == [10] * 3


def test_objects_load_only_when_asked_for():
    save_checkpoint({"args": argparse.Namespace(lr=1)}, "saved")
    with pytest.raises(LaunchError, match=r"holds a .*Namespace.*weights_only=False\.$"):
        load_checkpoint("saved")
    assert load_checkpoint("saved", weights_only=False)["args"].lr == 1


@pytest.mark.parametrize("kept", [0, 2, 500, -1])
def test_damaged_file_is_named_and_passed_over_only_for_a_whole_one(kept, capsys):
    for step in (1, 2):
        save_checkpoint(torch.full([999], step), "saved")
    newest = Path("saved/checkpoint-00000002.pt")
    newest.write_bytes(newest.read_bytes()[:kept])
    assert load_checkpoint("saved")[0] == 1
    assert "00000002.pt is damaged, so the checkpoint before it" in capsys.readouterr().err
    Path("saved/checkpoint-00000001.pt").unlink()
    with pytest.raises(LaunchError, match=r"00000002\.pt is damaged.*Move it away"):
        load_checkpoint("saved")


def test_file_in_place_of_the_folder_is_refused():
    write("model.pt", "")
    with pytest.raises(LaunchError, match=r"in model\.pt \(Not a directory\)"):
        load_checkpoint("model.pt")
    with pytest.raises(LaunchError, match=r"cannot save a checkpoint in model\.pt"):
        save_checkpoint({}, "model.pt")


def test_kill_before_any_file_operation_or_within_the_write_leaves_a_whole_checkpoint():
    script = """
        import gc, io, itertools, os, resource, signal, sys, torch
        from ddplaunch import load_checkpoint, save_checkpoint

        def before_operation(number):
            operations = itertools.count()
            def watch(frame, event, called):
                owner = getattr(called, "__self__", None)
                on_files = owner is sys.modules["posix"] or isinstance(owner, io.BufferedWriter)
                if event == "c_call" and on_files and called is not os.fspath:
                    if next(operations) == number:
                        os.kill(os.getpid(), signal.SIGKILL)
            sys.setprofile(watch)

        def at_byte(number):  # the kernel ends the process there, with as little warning
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (number, number))

        def save(step):
            save_checkpoint([torch.full([9000], step), torch.full([5], step)], "saved")

        def load():
            (step,) = set(torch.cat(load_checkpoint("saved")).tolist())
            return step

        save(0)
        gc.freeze()
        for doom, stride in (before_operation, 1), (at_byte, 6007):
            for number in itertools.count(0, stride):
                before = load()
                if not (child := os.fork()):
                    doom(number)
                    save(before + 1)
                    os._exit(0)
                killed = os.WIFSIGNALED(os.waitpid(child, 0)[1])
                print(doom.__name__, "killed" if killed else "done", load() - before)
                if not killed:
                    break
    """
    result = succeeded(run("python", write("t.py", script), env={"OMP_NUM_THREADS": 1}))
    phases = ["before_operation killed 0", "before_operation killed 1", "before_operation done 1"]
    phases += ["at_byte killed 0", "at_byte done 1"]
    assert list(dict.fromkeys(result.out.splitlines())) == phases
    assert len(os.listdir("saved")) == 3


def test_full_disk_raises_on_every_rank_and_keeps_the_last_checkpoint():
    private = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("a small disk needs a mount namespace")
    script = """
        import os, torch, ddplaunch
        ddplaunch.save_checkpoint(torch.ones(10), "disk")
        try:
            ddplaunch.save_checkpoint(torch.zeros(1 << 20), "disk")
        except ddplaunch.LaunchError as error:
            names = sorted(os.listdir("disk"))[1:]
            print(error, names, ddplaunch.load_checkpoint("disk").sum().item())
    """
    os.mkdir("disk")
    launch = f"ddplaunch --nproc-per-node 2 {write('t.py', script)}"
    result = succeeded(
        run(*private, "sh", "-c", f"mount -t tmpfs -o size=1m none disk && {launch}")
    )
    first, second = result.out.splitlines()
    assert first == second
    assert re.search(r"No space left on device.* \['checkpoint-00000001.pt'\] 10.0$", first)


@pytest.mark.core
@pytest.mark.full
def test_ranks_load_their_own_states_or_all_raise_and_sharded_state_is_refused():
    script = """
        import os, torch, torch.distributed as dist
        from torch.distributed._tensor import Shard, distribute_tensor
        from ddplaunch import LaunchError, load_checkpoint, save_checkpoint

        def show(name, call, *arguments):
            try:
                print(f"{name}:", call(*arguments))
            except LaunchError as error:
                print(f"{name}:", error)

        rank = int(os.environ["RANK"])
        save_checkpoint(rank, "shared")
        assert load_checkpoint("shared") == rank
        dist.init_process_group("gloo")
        for step in range(20):
            own = {"offset": step * rank, "draws": torch.rand(2), "none": rank or None}
            save_checkpoint({"same": torch.ones(99999), "own": own}, "shared")
            assert os.path.exists(f"shared/checkpoint-{step + 2:08}.pt")
            assert str(load_checkpoint("shared")["own"]) == str(own)
        part = "shared/by-rank-1-of-2.checkpoint-00000021"
        assert (len(os.listdir("shared")), os.path.getsize(part) < 9999) == (5, True)
        save_checkpoint(None if rank else "built by rank 0", "gathered")
        assert load_checkpoint("gathered") == "built by rank 0"

        os.mkdir(f"node{rank}")
        os.chdir(f"node{rank}")  # as if each had a disk of its own
        save_checkpoint("first", "local")
        show("missing", load_checkpoint, "local")
        os.makedirs("local", exist_ok=True)
        torch.save(f"rank {rank}'s", "local/checkpoint-00000001.pt")
        show("different", load_checkpoint, "local")
        os.symlink("../../node0/local/checkpoint-00000001.pt", "link")
        os.mkdir("stale")
        os.rename("link", "stale/checkpoint-00000001.pt")
        if rank:
            torch.save("newer", "stale/checkpoint-00000002.pt")
        show("newer on one", load_checkpoint, "stale")

        shard = distribute_tensor(torch.ones(4), dist.init_device_mesh("cpu", (2,)), [Shard(0)])
        show("sharded", save_checkpoint, {"model": [{"w": shard}]}, "never")
        show("module", save_checkpoint, torch.nn.ParameterList([shard]), "never")
        assert not os.path.exists("never")
        if rank == 0:
            save_checkpoint("alone", "../alone")
    """
    lines = succeeded(ddplaunch("--nproc-per-node=2", write("t.py", script))).out.splitlines()
    said = dict(line.split(": ", 1) for line in lines)
    assert sorted(lines) == sorted(2 * [f"{name}: {text}" for name, text in said.items()])
    assert said["newer on one"] == "rank 0's"
    assert said["missing"].startswith("rank 1 cannot read local/checkpoint-00000001.pt")
    assert said["different"].startswith("rank 1 and rank 0 see different files")
    assert said["sharded"].startswith("state['model'][0]['w'] is a DTensor")
    assert "is a DTensor" in said["module"]
    assert said["sharded"].endswith("torch.distributed.checkpoint.")
    assert load_checkpoint("alone") == "alone"


@pytest.mark.full
@pytest.mark.skipif(torch.__version__ < "2.6", reason="the example uses fully_shard")
def test_sharded_example_saves_when_warned_and_resumes_as_if_never_stopped():
    def losses(result):
        return {int(step): loss for step, loss in re.findall(r"step (\d+) loss (\S+)", result.out)}

    example = ["--nproc-per-node=2", EXAMPLES / "sharded_checkpoint.py"]
    warned = Running(["ddplaunch", *example, "saved", 10**9])
    warned.wait_for("step 3 ")
    warned.process.send_signal(signal.SIGUSR1)
    before = losses(warned.finish())
    epochs = max(before) // 4 + 2
    after = losses(succeeded(ddplaunch(*example, "saved", epochs)))
    assert min(after) == max(before) + 1
    assert before | after == losses(succeeded(ddplaunch(*example, "other", epochs)))


@needs_gpu
def test_gpu_tensors_load_onto_each_ranks_own_device_and_cpu_ones_stay():
    script = """
        import torch, ddplaunch
        ctx = ddplaunch.init()
        state = [torch.ones(2, device=ctx.device), torch.get_rng_state()]
        ddplaunch.save_checkpoint(state, "saved")
        print(ctx.rank, *(tensor.device for tensor in ddplaunch.load_checkpoint("saved")))
    """
    result = succeeded(ddplaunch("--devices=0,cpu", write("t.py", script), env=REAL_GPU))
    assert sorted(result.out.splitlines()) == ["0 cuda:0 cpu", "1 cpu cpu"]
