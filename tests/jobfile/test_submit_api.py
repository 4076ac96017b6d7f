"""`ddplaunch.submit`, `ddplaunch.Job` and the Hydra launcher, as a user on the login node."""

from pathlib import Path

import pytest
from support.history import History, commit_all, program
from support.processes import succeeded, write

pytestmark = pytest.mark.cluster


def python(cluster, text, *arguments, name="driver.py", **env):
    env = {"XDG_CONFIG_HOME": Path.cwd(), **env}
    return cluster.start("head", "python", write(name, text), *arguments, env=env).wait()


def test_script_then_function_with_the_site_file_the_snapshot_and_no_side_effect(cluster):
    write("ddplaunch/site.yaml", "env: {SITE: ours}")
    write("train.py", "import os, sys; print(sys.argv[1:]); open('best', 'w').write('7')")
    write("helper.py", "FACTOR = 10")
    commit_all()
    driver = """
        import os, stat, subprocess, sys, ddplaunch
        before = os.getcwd(), dict(os.environ)

        def evaluate(rank, path):
            import torch, torch.distributed as dist, helper
            dist.all_reduce(total := torch.ones(1))
            return rank, total.item(), helper.FACTOR * int(open(path).read()), os.environ["SITE"]

        job = ddplaunch.submit("train.py", "--lr", 0.1, "a b", nodes=2, time="2h", hold=True)
        score = ddplaunch.submit(evaluate, "best", ntasks_per_node=2, after=job, cpus_per_gpu=1)
        assert "torch" not in sys.modules and before == (os.getcwd(), dict(os.environ))
        assert (job.state, score.state, job.tasks, job.logs()) == ("pending", "pending", [], "")
        assert "cpus-per-gpu is left out" in score.warnings[-1]
        try:
            score.wait(0.1)
        except TimeoutError:
            open("helper.py", "w").write("FACTOR = -1")
            subprocess.run(["scontrol", "release", job.id])
        assert score.result() == [(0, 2, 70, "ours"), (1, 2, 70, "ours")], score.result()
        assert (job.wait(), job.result()) == ("completed", None)
        assert job.logs().count("['--lr', '0.1', 'a b']") == 2
        open("id", "w").write(score.id)
    """
    assert python(cluster, driver) == (0, "", "")
    later = "import ddplaunch; print(ddplaunch.Job(open('id').read()).result()[1][2])"
    assert python(cluster, later) == (0, "70\n", "")
    (folder,) = Path(".ddplaunch/calls").iterdir()
    assert {path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()]} == {0}
    assert "evaluate" in History(cluster).out("status", Path("id").read_text())


def test_failure_raises_and_ends_what_waits_for_it(cluster):
    driver = r"""
        import ddplaunch, pytest

        def fail(rank):
            return 1 / (1 - rank)

        job = ddplaunch.submit(fail, ntasks_per_node=2)
        waiting = ddplaunch.submit(fail, after=job)
        with pytest.raises(ddplaunch.RankError, match=r"(?s)rank 1 on gpu.*1 / \(1 -") as caught:
            job.result()
        assert (caught.value.rank, job.state) == (1, "failed")
        for each in (waiting, ddplaunch.submit(fail, after=job.id)):
            with pytest.raises(ddplaunch.LaunchError, match=rf"waited for \({job.id}\) did not"):
                each.result()
        (held := ddplaunch.submit(fail, hold=True)).cancel()
        assert held.wait() == "cancelled"
        for call, cause in [
            (lambda: ddplaunch.submit(fail, nodez=1), "Did you mean nodes"),
            (lambda: ddplaunch.submit(fail, 1), "cannot call fail"),
            (lambda: ddplaunch.submit(fail, sweep={"a": 1}), "no sweep"),
            (lambda: ddplaunch.submit(fail, partition="none"), "partition"),
            (lambda: ddplaunch.submit("missing.py"), "no script"),
            (lambda: ddplaunch.Job(999999), "no job"),
            (lambda: ddplaunch.Job(f"{job.id}_1"), "no array"),
        ]:
            with pytest.raises(ddplaunch.LaunchError, match=cause):
                call()
    """
    assert python(cluster, driver) == (0, "", "")
    assert len(list(Path(".ddplaunch/calls").iterdir())) == 4


@pytest.mark.parametrize("pack", [None, 1])
def test_sweep_gives_a_function_its_values_as_they_are(cluster, pack):
    driver = f"""
        import ddplaunch, pytest

        def scale(rank, by, size, lr):
            print("given", lr)
            return size * by, 1 / lr

        job = ddplaunch.submit(scale, 2, sweep={{"size": [(1,)], "lr": [0.5, 0, 4]}}, pack={pack})
        assert [task.id for task in job.tasks] == [f"{{job.id}}_{{n}}" for n in range(3)]
        assert job.wait() == "failed"
        assert [task.state for task in job.tasks] == ["completed", "failed", "completed"]
        assert ddplaunch.Job(f"{{job.id}}_[0,2]").result() == [[((1, 1), 2)], [((1, 1), 0.25)]]
        assert "[2] given 4" in job.logs() and "\\ngiven 4" in job.tasks[2].logs()
        with pytest.raises(ddplaunch.RankError, match="ZeroDivisionError"):
            job.result()
    """
    assert python(cluster, driver) == (0, "", "")


def test_waiting_for_many_jobs_asks_slurm_as_seldom_as_for_one(cluster):
    for name in ("squeue", "sacct", "scontrol"):
        folder = program(f"bin/{name}", f'echo >> asked; PATH=${{PATH#*:}} exec {name} "$@"').parent
    driver = """
        import os, time, ddplaunch
        from concurrent.futures import ThreadPoolExecutor
        jobs = [ddplaunch.submit(__file__, hold=True, snapshot=False) for _ in range(40)]
        open("asked", "w").close()
        began = time.monotonic()
        with ThreadPoolExecutor(40) as pool:
            waits = [pool.submit(job.wait, 3) for job in jobs]
        assert {type(each.exception()) for each in waits} == {TimeoutError}
        assert {ddplaunch.Job(job.id).state for job in jobs} == {"pending"}
        assert 2 <= os.path.getsize("asked") <= 3 + time.monotonic() - began
    """
    succeeded(python(cluster, driver, PATH=f"{folder}:{cluster.env['PATH']}"))


def test_hydra_runs_its_sweep_through_us(cluster):
    app = """
        import hydra, os

        @hydra.main("conf", "config", version_base=None)
        def main(config):
            import torch.distributed as dist
            dist.init_process_group("gloo")
            folder = hydra.core.hydra_config.HydraConfig.get().runtime.output_dir
            with open(f"{folder}/result-{dist.get_rank()}", "w") as file:
                print(1 / config.lr, dist.get_world_size(), file=file)

        main()
    """
    ours = "hydra/launcher=ddplaunch", "hydra.launcher.ntasks_per_node=2"
    words = "-m", *ours, "+hydra.launcher.max_restarts=0", "hydra.sweep.dir=out", "lr=2,0"
    write("conf/config.yaml", "lr: 1")
    history = History(cluster)
    result = python(cluster, app, *words, name="app.py")
    assert (result.status, "ZeroDivisionError" in result.err) == (1, True), result
    assert [path.read_text() for path in Path("out/0").glob("result-*")] == ["0.5 2\n"] * 2
    tasks = history.tasks("app")
    assert [(task["values"]["overrides"], task["state"]) for task in tasks] == [
        ("lr=2", "completed"),
        ("lr=0", "failed"),
    ]
