"""A run owns its saves: nothing else picks them up, and no other run writes to their folder."""

import re
import zipfile
from pathlib import Path

import pytest
from support.cluster import shell
from support.processes import Running, ddplaunch, succeeded, write

pytestmark = pytest.mark.local

SAVES = """
    import os, sys, time, ddplaunch
    state = ddplaunch.load_checkpoint("shared") or {"step": 0, "by": []}
    state = {"step": state["step"] + 1, "by": [*state["by"], sys.argv[1]]}
    ddplaunch.save_checkpoint(state, "shared")
    print("saved", *state["by"])
    while os.path.exists("hold"): time.sleep(0.05)
"""
# Each step adds `lr` to the weight. The first start is warned in its second call.
FITS = """
    import os, signal, sys, time, lightning, torch
    lr, start = float(sys.argv[1]), int(os.environ.get("SLURM_RESTART_COUNT", 0))
    class Model(lightning.LightningModule):
        def __init__(self, call):
            super().__init__()
            self.call, self.w = call, torch.nn.Parameter(torch.zeros(1))
        def on_train_start(self):
            print("SEEN call", self.call, "from", self.global_step)
        def training_step(self, _):
            if (start, self.call, self.global_step) == (0, 2, 2):
                os.kill(os.getpid(), signal.SIGUSR1)
            return -self.w.sum()
        def test_step(self, _):
            print("SEEN tests", self.w.item())
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr)
    for call in 1, 2:
        trainer = lightning.Trainer(max_epochs=1, barebones=True)
        trainer.fit(model := Model(call), torch.utils.data.DataLoader(range(8)))
    trainer.test(model, torch.utils.data.DataLoader(range(1)), verbose=False)
"""


def test_second_run_is_refused_while_the_first_writes_and_later_told_whose_save_it_loads():
    write("hold", "")
    first = Running(["ddplaunch", write("t.py", SAVES), "a"])
    first.wait_for("saved a")
    refused = ddplaunch("t.py", "b")
    assert re.search(
        r"run \w+ is writing to shared\. .*--placeholders", refused.err.splitlines()[-1]
    )
    Path("hold").unlink()
    succeeded(first.finish())
    later = succeeded(ddplaunch("t.py", "c"))
    assert later.out == "saved a c\n"
    assert re.search(r"loading from shared, which run \w+ saved at step 1\n", later.err)


@pytest.mark.parametrize("argument", ["same", "$SLURM_ARRAY_TASK_ID"])
def test_chain_goes_on_but_a_task_with_other_values_is_refused(cluster, argument):
    body = f"exec ddplaunch {write('t.py', SAVES)} {argument}"
    job = cluster.submit("--array=1-2%1", body, ".")
    log = job.finish().out
    if argument == "same":
        assert "saved same same" in log
        assert f"which job {job.id}_1 saved at step 1" in log
    else:
        assert re.findall("(?m)^saved .*", log) == ["saved 1"]
        assert f"belongs to job {job.id}_1, a task of this sweep with other values" in log


@pytest.mark.full
def test_each_task_and_each_fit_resumes_only_its_own_save_and_test_sees_the_last_weights(cluster):
    task = "$SLURM_ARRAY_TASK_ID"
    body = f"exec ddplaunch {write('t.py', FITS)} {task} > task-{task}-$SLURM_RESTART_COUNT"
    succeeded(cluster.submit("--array=1,100 --requeue", body, ".").finish())
    for lr in (1, 100):
        seen = re.findall("SEEN (.*)", Path(f"task-{lr}-1").read_text())
        assert seen == ["call 1 from 0", "call 2 from 3", f"tests {8.0 * lr}"]
    assert not [*Path().rglob("*.ckpt"), *Path().glob(".ddplaunch-resume")]


@pytest.mark.full
def test_start_whose_save_is_gone_fails_in_place_of_training_from_step_0(cluster):
    body = f"rm -rf .ddplaunch-resume\nexec ddplaunch {write('t.py', FITS)} 1"
    result = cluster.submit("--requeue", body, ".").finish()
    assert result.status == 1
    assert "this start would begin at step 0, but the run saved step 3 in" in result.out


def test_three_starts_that_get_no_further_end_the_job(cluster):
    script = """
        import ddplaunch
        ctx = ddplaunch.init()
        for step in ddplaunch.resumable(range(3), "saved"):
            ctx.requeue()
    """
    job = cluster.submit("--requeue", shell("exec", "ddplaunch", write("t.py", script)), ".")
    result = job.finish()
    assert (result.status, job.field("Restarts")) == (1, "3")
    assert "3 starts in a row have saved nothing beyond step 0" in result.out.splitlines()[-1]


def test_save_that_is_under_way_is_not_cut_short_by_another_ranks_failure():
    script = """
        import os, time, torch
        class Slow:
            def __reduce__(self):
                open("saving", "w").close()
                time.sleep(4)
                return int, ()
        if os.environ["RANK"] == "0":
            torch.save({"slow": Slow(), "last": torch.ones(1)}, "plain.pt")
        while not os.path.exists("saving"): time.sleep(0.05)
        assert os.environ["RANK"] == "0"
    """
    result = ddplaunch("--nproc-per-node=2", write("t.py", script))
    assert result.status == 1
    assert any("/data/" in name for name in zipfile.ZipFile("plain.pt").namelist())
