"""Nodes crash and are cut off under both Slurms, in jobs of a user who is not root."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from support.cluster import shell
from support.confined import UnshrinkableCluster
from support.ledger import LEDGER, assert_no_two_copies, await_hosts, our_lines
from support.processes import EXAMPLES, ddplaunch, marked, succeeded, wait_until, write

pytestmark = pytest.mark.local

SILENT = "no answer to gpu08 for 4 s"
SHARE = r"\d+% of the run's time was spent training"


def submit(site, options, *flags, script=LEDGER):
    command = shell("ddplaunch", "--log-dir=logs", *flags, *script)
    return site.submit(options, f"exec {command}", ".", {"OMP_NUM_THREADS": 1})


def runs_on(job, *numbers, requeues=0):
    return await_hosts([f"gpu{n:02}" for n in numbers], lambda: job.log, requeues)


def report():
    return json.loads(Path("logs/report.json").read_text())


def finish(job):
    write("go", "")
    log = succeeded(job.finish()).out
    assert job.field("JobState") == "COMPLETED"
    assert_no_two_copies()
    return log


@pytest.mark.full
def test_job_outlives_a_cut_and_a_lost_spare_at_once_and_their_going_down(site):
    job = submit(site, "-N4 --ntasks-per-node=2", "--spare-nodes=2")
    runs_on(job, 8, 8, 9, 9)
    write("slow-gpu09", "")  # it is deaf to TERM, so only a prompt KILL stops its writing
    site.crash("gpu10")
    site.cut("gpu09")
    runs_on(job, 8, 8, 11, 11)
    site.await_down("gpu09")
    site.await_down("gpu10")
    site.heal("gpu09")
    log = finish(job)
    assert "on gpu[08-09], with gpu[10-11] to spare" in log
    assert "rank 3 of 4 on gpu11 slurm 1 2 4 gpu[08,11]" in log
    assert (job.field("Restarts"), job.field("NodeList")) == ("0", "gpu[08,11]")
    *events, last = our_lines(log)
    assert events == [
        f"gpu10 was lost while it waited: {SILENT}; 1 spare left",
        f"gpu09 was lost: {SILENT}; gpu11 takes over",
    ]
    assert re.fullmatch(SHARE, last)
    assert log.endswith(f"{last}\n")
    assert set(os.listdir()) == {"go", "ledger", "logs", "slow-gpu09", job.log_path.name}
    first, second = report()["attempts"]
    assert (first["hosts"][-1], second["hosts"][-1]) == ("gpu09", "gpu11")
    assert first["started_at"] < first["ended_at"] <= second["started_at"] < second["ended_at"]
    assert ([each["text"] for each in report()["events"]], report()["restarts"]) == (events, 0)


@pytest.mark.full
def test_loss_during_a_restart_and_then_two_at_once_leave_fewer_nodes(site):
    # With no accounting database, 22.05 shrinks a job only once.
    job = submit(site, "-N4 --no-kill", "--nnodes=1:4", "--max-restarts=1", "--shutdown-timeout=9")
    runs_on(job, 8, 9, 10, 11)
    write("slow-gpu09", "")
    write("crash-gpu10", "")
    job.wait_for("stopping on gpu09")
    Path("crash-gpu10").unlink()
    site.crash("gpu09")
    runs_on(job, 8, 10, 11)
    assert "rank 2 of 3 on gpu11 slurm 2 3 3 gpu[08,10-11]" in job.log
    site.crash("gpu10", "gpu11")
    runs_on(job, 8)
    log = finish(job)
    assert "rank 0 of 1 on gpu08 slurm 0 1 1 gpu08" in log
    assert f"gpu09 was lost: {SILENT}; going on with 3 ranks on 3 nodes" in our_lines(log)
    assert (job.field("Restarts"), report()["restarts"]) == ("0", 0)


@pytest.mark.full
def test_job_is_requeued_without_the_lost_node_and_keeps_its_exclusions(site):
    job = submit(site, "-N2 --requeue -x gpu10", "--requeue-on=lost-node")
    runs_on(job, 8, 9)
    site.crash("gpu09")
    runs_on(job, 8, 11, requeues=1)
    assert job.field("ExcNodeList") == "gpu[09-10]"
    log = finish(job)
    assert re.search(rf"; job {job.id}, requeue 1, started [\d :-]+ on gpu\[08,11\]; logs in", log)
    assert f"failed: rank 1 on gpu09 was lost: {SILENT}" in our_lines(log)
    assert f"requeueing job {job.id} (1 of at most 100), without gpu09" in our_lines(log)
    assert not list(Path().glob("slurm_job*"))


@pytest.mark.soak
@pytest.mark.parametrize(
    ("options", "why"),
    [("-N4", "needs 4 nodes, and only 3 others"), ("-w gpu[08-09]", "asks for it by name")],
)
def test_node_that_the_job_cannot_do_without_is_not_excluded(cluster, options, why):
    job = submit(cluster, f"{options} --requeue", "--requeue-on=lost-node")
    nodes = range(8, 12 if options == "-N4" else 10)
    runs_on(job, *nodes)
    cluster.filter("gpu09", "tcp dport { 6817, 6818 } accept", "tcp sport 15000-29000 drop")
    job.wait_for("requeueing job")
    cluster.filter("gpu09")
    runs_on(job, *nodes, requeues=1)
    assert f"gpu09 is not excluded: the job {why}" in finish(job)
    assert job.field("ExcNodeList") == "(null)"


@pytest.mark.full
@pytest.mark.parametrize("options", ["", pytest.param("--no-kill", marks=pytest.mark.soak)])
def test_lost_lead_is_recorded_by_another_node_and_the_job_is_requeued(site, options):
    job = submit(site, f"-N3 --requeue {options}", "--spare-nodes=1")
    runs_on(job, 8, 9)
    site.crash("gpu08")
    verdict = "the lead, with rank 0 on gpu08, was lost: no answer to gpu09 for 4 s"
    wait_until(lambda: Path("logs/report.json").exists(), lambda: job.log)
    assert report()["attempts"][-1]["failure"]["summary"] == verdict
    runs_on(job, 9, 10, requeues=1)
    assert our_lines(finish(job)).count(f"failed: {verdict}") == 1
    assert report()["earlier"][0]["status"] == 1


@pytest.mark.full
def test_lead_that_is_cut_off_does_not_go_on_alone(site):
    job = submit(site, "-N2 --requeue", "--nnodes=1:2")
    runs_on(job, 8, 9)
    site.cut("gpu08")
    runs_on(job, 9, 10, requeues=1)
    job.wait_for("rank 0 on gpu08 was lost: it reached no other node")
    assert "of 1 on gpu08" not in finish(job)


@pytest.mark.full
@pytest.mark.parametrize("kind_of_site", [UnshrinkableCluster])
def test_site_that_forbids_shrinking_is_named_and_its_requeue_takes_over(site):
    job = submit(site, "-N3 --requeue", "--spare-nodes=1")
    runs_on(job, 8, 9)
    site.crash("gpu09")
    runs_on(job, 8, 10)
    job.wait_for(f"Slurm does not let job {job.id} give up gpu09")
    runs_on(job, 8, 10, requeues=1)
    assert "Submit with --no-kill" in finish(job)


def test_example_that_loses_a_node_during_a_save_ends_with_the_same_weights(site):
    # The third save waits, on the lead, until the node is gone.
    script = f"""
        import os, runpy, time, torch
        saves, save = [], torch.save

        def slow_save(*arguments):
            saves.append(save(*arguments))
            if len(saves) == 3 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                print("saving", flush=True)
                while not os.path.exists("crashed"):
                    time.sleep(0.05)

        torch.save = slow_save
        import ddplaunch
        runpy.run_path({str(EXAMPLES / "train.py")!r}, run_name="__main__")
    """
    train = ["--steps=10", "--save-every=2", "--batch=4", "--checkpoints"]
    flags = ["--spare-nodes=1", "--node-timeout=4", "--device=cpu"]
    job = submit(site, "-N3", *flags, script=[write("slow.py", script), *train, "disturbed"])
    job.wait_for("saving")
    site.crash("gpu09")
    write("crashed", "")
    log = succeeded(job.finish()).out
    assert "resumed after step 6" in log
    assert "rank 1 of 2 on gpu10" in log
    threads = {"OMP_NUM_THREADS": 1}
    succeeded(ddplaunch("--nproc-per-node=2", EXAMPLES / "train.py", *train, "calm", env=threads))
    ours, theirs = (torch.load(max(Path(each).glob("*.pt"))) for each in ("disturbed", "calm"))
    assert ours["step"] == theirs["step"] == 10
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)


def test_under_the_users_own_srun_a_spare_takes_over_from_a_dead_agent(cluster):
    launch = shell("ddplaunch", "--spare-nodes=1", *LEDGER)
    several = succeeded(cluster.submit("-N2 -n4", f"srun {launch}; true", ".").finish())
    assert "--spare-nodes needs one ddplaunch on each node" in several.out
    job = cluster.submit("-w gpu[08-10]", f"exec srun {launch}", ".")
    runs_on(job, 8, 9)
    agents = (p for p in marked(job.mark) if p.name() == "ddplaunch")
    next(p for p in agents if p.environ().get("SLURMD_NODENAME") == "gpu09").kill()
    runs_on(job, 8, 10)
    write("go", "")
    log = job.finish().out
    assert "warning: a lost node stays in this job" in log
    assert "gpu09 was lost: its agent died; gpu10 takes over" in log
