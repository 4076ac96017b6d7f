"""Unmodified scripts meet a real time limit on two nodes, and go on."""

import re
from pathlib import Path

import pytest
from support.cluster import shell
from support.processes import EXAMPLES, ROOT, UNTIL_GO, ddplaunch, succeeded, wait_until, write

pytestmark = pytest.mark.local

(RECIPE,) = re.findall(r"(?ms)^```bash\n(.*?)^```$", (ROOT / "docs/resuming.md").read_text())
# Slow in its first start only. The limit is then brought forward, so that Slurm itself warns it.
SLOW_AT_FIRST = '[ "$SLURM_RESTART_COUNT" ] || export STEP_SECONDS=0.5\n'


def shorten(cluster, job, seconds):
    cluster.slurm("scontrol", "update", f"JobId={job.id}", f"EndTime=now+{seconds}")


def await_requeue(cluster, job):
    wait_until(lambda: job.field("Restarts") == "1", lambda: job.log)
    cluster.slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=10")


def finished(log):
    return re.findall(r"finished at step (\d+): (.*)", log)


@pytest.mark.full
@pytest.mark.parametrize(
    ("framework", "prefix"),
    [("lightning", ""), pytest.param("trainer", "exec srun ", marks=pytest.mark.soak)],
)
def test_recipe_ends_with_the_weights_of_an_uninterrupted_run(cluster, framework, prefix):
    Path("examples").symlink_to(EXAMPLES)
    options = " ".join(re.findall(r"(?m)^#SBATCH (.*)", RECIPE))
    line = RECIPE.splitlines()[-1].replace("lightning", framework)
    options = options.replace("B:", "") if prefix else options
    body = f"{UNTIL_GO}\n{SLOW_AT_FIRST}{prefix}{line}"
    job = cluster.submit(options, body, ".", {"OMP_NUM_THREADS": 1})
    wait_until(lambda: job.field("JobState") == "RUNNING", "its start")
    shorten(cluster, job, 160 if prefix else 280)  # Without exec, our clock has to come first.
    write("go", "")
    await_requeue(cluster, job)
    log = succeeded(job.finish()).out
    (step,) = re.findall(r"saved at step (\d+)", log)
    assert (0 < int(step) < 300, job.field("Restarts"), "nothing handles" in log) == (
        True,
        "1",
        False,
    )
    assert f"resuming after step {step}\n" in log
    Path("whole").mkdir()
    script = EXAMPLES / Path(line.split()[-1]).name
    whole = ddplaunch("--nproc-per-node=2", script, cwd="whole", env={"OMP_NUM_THREADS": 1})
    assert finished(log) == finished(succeeded(whole).out) != []


TRL = """
    import datasets, tokenizers, transformers, trl
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "<eos>": 1}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>")
    size = dict(vocab_size=2, n_embd=4, n_layer=1, n_head=1, n_positions=8)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**size))
    class Talks(transformers.TrainerCallback):
        def on_step_end(self, *_, **__): print("stepped")
    config = trl.SFTConfig("output", max_steps=10**6, use_cpu=True, bf16=False, disable_tqdm=True)
    data = datasets.Dataset.from_dict({"input_ids": [[0, 0, 1]] * 8})
    parts = dict(train_dataset=data, processing_class=tokenizer, callbacks=[Talks()])
    trl.SFTTrainer(model, config, **parts).train()
    print("finished")
"""


@pytest.mark.framework
@pytest.mark.full
def test_preempted_trl_trainer_saves_and_is_requeued(cluster):
    body = shell("exec", "ddplaunch", write("t.py", TRL))
    job = cluster.submit("-N1 -p low", body, ".", {"HF_HUB_OFFLINE": 1, "HF_HOME": Path.cwd()})
    job.wait_for("stepped")
    cluster.submit(f"-w {job.field('BatchHost')} --exclusive", "true", ".")
    job.wait_for("requeueing job")
    (step,) = re.findall(r"saved at step (\d+)", job.log)
    assert (job.log.count("stepped"), "finished\n" in job.log) == (int(step), False)
    assert list(Path("output/.ddplaunch-resume").rglob(f"checkpoint-{step}/optimizer.pt"))


@pytest.mark.full
def test_lightning_is_left_alone_if_its_requeue_is_turned_off(cluster):
    script = (
        (EXAMPLES / "lightning_resumes.py")
        .read_text()
        .replace(
            'strategy="ddp",',
            "plugins=[lightning.fabric.plugins.environments.SLURMEnvironment(auto_requeue=False)],",
        )
    )
    script = "import lightning.fabric.plugins.environments\n" + script.replace(
        "        time.sleep(", "        os.kill(os.getpid(), 10)\n        time.sleep("
    )
    log = succeeded(
        cluster.submit("-N1", shell("ddplaunch", write("t.py", script)), ".").finish()
    ).out
    assert (len(finished(log)), "requeueing" in log) == (1, False)


@pytest.mark.full
@pytest.mark.parametrize("flag", ["", "--requeue-on=time-limit"])
def test_term_in_the_middle_of_a_lightning_step_is_no_success(cluster, flag):
    terms = "        self.global_step == 5 and os.kill(os.getpid(), 15)\n        time.sleep("
    script = (EXAMPLES / "lightning_resumes.py").read_text().replace("        time.sleep(", terms)
    result = cluster.submit(
        "-N1 --no-requeue", f"ddplaunch {flag} {write('t.py', script)}", "."
    ).finish()
    assert (result.status, finished(result.out)) == (1 if flag else 143, [])
    assert Path(".ddplaunch-resume").exists() == bool(flag)


@pytest.mark.full
def test_signal_that_lightning_is_told_to_requeue_on_has_no_deadline_of_ours(cluster):
    script = (EXAMPLES / "lightning_resumes.py").read_text()
    environment = "SLURMEnvironment(requeue_signal=1)"
    script = f"from lightning.pytorch.plugins.environments import SLURMEnvironment\n{script}"
    script = script.replace('strategy="ddp",', f'strategy="ddp", plugins=[{environment}],')
    slow_save = "    def on_save_checkpoint(self, _): time.sleep(float(os.environ['SAVE_S']))\n"
    script = script.replace("    def configure", f"{slow_save}    def configure")
    script = script.replace("        time.sleep(", "        print('stepped'); time.sleep(")
    first = 'export SAVE_S=0; [ "$SLURM_RESTART_COUNT" ] || export SAVE_S=6 STEP_SECONDS=0.5'
    line = shell("exec", "ddplaunch", "--shutdown-timeout=1", write("t.py", script))
    job = cluster.submit("-N1 --requeue", f"{first}\n{line}", ".")
    job.wait_for("stepped")
    cluster.slurm("scancel", "--batch", "--signal=HUP", job.id)
    log = succeeded(job.finish()).out
    assert (len(finished(log)), "resuming after step" in log, "failed" in log) == (1, True, False)


@pytest.mark.parametrize("has_names", [True, False])
def test_unknown_version_gets_a_warning(has_names):
    write("transformers/__init__.py", "__version__ = '99.0'")
    trainer = f"""
        from types import SimpleNamespace
        TrainerCallback = object
        class Trainer:
            args = SimpleNamespace(world_size=1, output_dir="out", save_strategy="no")
            def train(self, resume_from_checkpoint=None):
                print("ran")
            if {has_names}:
                __getattr__ = lambda self, name: lambda *_: None
    """
    write("transformers/trainer.py", trainer)
    script = write("t.py", "import torch, transformers.trainer as t; t.Trainer().train()")
    result = succeeded(ddplaunch("--max-restarts=1", script))
    assert result.out == "ran\n"
    assert re.search(r"warning: .*transformers 99.0", result.err)


ANY_SCRIPT = (
    '[ "$SLURM_RESTART_COUNT" ] && exec echo resumed; echo ready; {}while :; do sleep 1; done'
)


def start_any(cluster, *flags, trap=""):
    body = shell("exec", "ddplaunch", *flags, "--no-python", "sh", "-c", ANY_SCRIPT.format(trap))
    job = cluster.submit("-N2 --time=10", body, ".")
    job.wait_for("ready", 2)
    return job


def test_any_script_runs_until_just_before_the_limit(cluster):
    job = start_any(cluster, "--requeue-on=time-limit")
    shorten(cluster, job, 20)
    cluster.slurm("scancel", "-b", "-s", "USR1", job.id)
    await_requeue(cluster, job)
    log = succeeded(job.finish()).out
    assert (log.count("resumed"), "DUE TO TIME LIMIT" in log, "failed" in log) == (2, False, False)


@pytest.mark.full
def test_script_that_ignores_term_at_the_limit_is_requeued_before_slurms_kill(cluster):
    job = start_any(cluster, "--requeue-on=time-limit", trap="trap '' TERM; ")
    shorten(cluster, job, 2)
    await_requeue(cluster, job)


def test_cancel_is_no_time_limit(cluster):
    job = start_any(cluster, "--requeue-on=time-limit")
    cluster.slurm("scancel", job.id)
    job.finish()
    assert (job.field("JobState"), job.field("Restarts")) == ("CANCELLED", "0")


def test_warning_that_nothing_handles_gets_one_line(cluster):
    job = start_any(cluster)
    cluster.slurm("scancel", "-b", "-s", "USR1", job.id)
    job.wait_for("nothing handles SIGUSR1")
    assert "lose all work since its last checkpoint. Use --requeue-on time-limit." in job.log


@pytest.mark.full
def test_three_requeues_with_no_progress_end_the_job(cluster):
    write(
        "job.yaml", "requeue_on: [time-limit, hang]\nstall_timeout: 0.1\nlaunch: {no_python: true}"
    )
    text = succeeded(ddplaunch("sbatch", "--config=job.yaml", "sleep", "600")).out
    job = cluster.submit("-N1", text[text.index("\nexec ") :], ".", {"XDG_STATE_HOME": Path.cwd()})
    result = job.finish()
    assert (result.status, job.field("Restarts"), result.out.count("made no progress for 1 s")) == (
        1,
        "2",
        3,
    )
    assert "no progress in 3 starts in a row" in result.out.splitlines()[-1]
    assert not list(Path("ddplaunch/idle-requeues").iterdir())
