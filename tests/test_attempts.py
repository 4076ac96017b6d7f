"""Nothing of one attempt reaches the next, and one record tells of them all."""

import json
import os
import re
import time
from pathlib import Path

import psutil
import pytest
from support.cluster import shell
from support.meetings import ENDPOINT, run_on_hosts
from support.processes import UNTIL_GO, Running, ddplaunch, run, succeeded, write
from support.reports import HOST, verdict_of

pytestmark = pytest.mark.local

SAY_ID = "import os, ddplaunch; ddplaunch.init(); os.system('echo id $DDPLAUNCH_RUN_ID')"


def ids(log):
    return re.findall(r"(?m)^id (\S+)$", log)


def test_node_that_was_idle_at_the_stop_keeps_its_next_ranks(hosts):
    program = """
        if [ $TORCHELASTIC_RESTART_COUNT = 0 ]; then [ $RANK = 1 ] && exit 3; sleep 600; fi
        sleep 4; echo finished
    """
    words = ["--max-restarts=1", "--shutdown-timeout=1", "--no-python", "sh", "-c", program]
    assert [each[:2] for each in run_on_hosts(hosts, 2, *ENDPOINT, *words)] == [
        (0, "finished\n")
    ] * 2


@pytest.mark.full
def test_request_for_a_requeue_ends_with_its_attempt():
    script = """
        import time, ddplaunch
        ctx = ddplaunch.init()
        if ctx.restart_count == 0:
            if ctx.rank == 1: ctx.requeue()
            time.sleep(0.5)
            raise OSError("the save failed once")
    """
    result = succeeded(ddplaunch("--nproc-per-node=2", "--max-restarts=1", write("t.py", script)))
    assert "not requeued" not in result.err


@pytest.mark.full
@pytest.mark.parametrize("victim", ["preloader", "store"])
def test_dead_helper_is_replaced_by_a_restart(victim):
    script = """
        import os, time, torch.distributed as dist
        dist.barrier()
        print("ready", os.getppid())
        time.sleep(600 * (os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"))
    """
    launch = Running(["ddplaunch", "--nproc-per-node=2", "--max-restarts=1", write("t.py", script)])
    launch.wait_for("ready ", 2)
    preloader = psutil.Process(int(launch.out.split()[1]))
    store = min(preloader.children(), key=lambda child: child.pid)
    (preloader if victim == "preloader" else store).kill()
    result = succeeded(launch.finish())
    assert (result.out.count("ready "), f"its {victim} died" in result.err) == (4, True)


def test_stopped_preloader_does_not_hide_a_ranks_end():
    result = ddplaunch("--no-python", "sh", "-c", "kill -STOP $PPID; exit 3")
    assert (result.status, verdict_of(result.err)) == (3, f"rank 0 on {HOST} exited with status 3")


def test_debug_traces_the_leads_events():
    result = ddplaunch("--debug", "--max-restarts=1", "--no-python", "false")
    traced = re.findall(
        r"(?m)^ddplaunch: lead at [\d.]+ s: \w+ \S+ (\w+)\(attempt=(\d)", result.err
    )
    for attempt in "01":
        assert [
            kind for kind, n in traced if n == attempt and kind in ("Start", "RankEnded", "Done")
        ] == [*("Start", "RankEnded", "Done")]


@pytest.mark.full
def test_run_keeps_its_id_and_its_record_through_restarts_and_requeues(cluster):
    script = f"""
        {SAY_ID}
        ctx = ddplaunch.init()
        __import__("torch").distributed.barrier()
        if "SLURM_RESTART_COUNT" not in os.environ:
            assert ctx.restart_count
            ctx.requeue()
    """
    body = shell("exec", "ddplaunch", "--max-restarts=1", "--log-dir=logs", write("t.py", script))
    began = time.time()
    seen = ids(succeeded(cluster.submit("-N2", body, ".").finish()).out)
    report = json.loads(Path("logs/report.json").read_text())
    (earlier,) = report["earlier"]
    assert seen == [report["run_id"]] * 6
    assert (earlier["requeue"], report["requeue"], report["requeues"]) == (True, False, 1)
    attempts = [*earlier["attempts"], *report["attempts"]]
    assert [bool(attempt["failure"]) for attempt in attempts] == [True, False, False]
    times = [attempt[key] for attempt in attempts for key in ("started_at", "ended_at")]
    times = [began, *times, time.time()]
    assert times == sorted(times)


def test_array_tasks_and_a_job_that_a_rank_submits_have_ids_and_folders_of_their_own(cluster):
    write("inner.sh", "#!/bin/sh\nddplaunch --no-python sh -c 'echo id $DDPLAUNCH_RUN_ID'")
    program = """
        echo id $DDPLAUNCH_RUN_ID
        [ $SLURM_ARRAY_TASK_ID = 0 ] || exec sbatch -N1 --wait --output=inner.log inner.sh
        exit 3
    """
    body = shell("ddplaunch", "--log-dir=logs/%j", "--no-python", "sh", "-c", program)
    log = cluster.submit("-N1 --array=0-1", body, ".").finish().out
    assert len(set(ids(log + Path("inner.log").read_text()))) == 3
    reports = [json.loads(path.read_text()) for path in Path("logs").glob("[0-9]*/report.json")]
    assert sorted(report["status"] for report in reports) == [0, 3]


def test_array_tasks_that_share_a_folder_each_keep_a_report(cluster):
    body = "ddplaunch --log-dir=logs --no-python sh -c 'exit $SLURM_ARRAY_TASK_ID'"
    cluster.submit("-N1 --array=0,3", body, ".").finish()
    reports = [json.loads(path.read_text()) for path in Path("logs").glob("report-*.json")]
    assert sorted(report["status"] for report in reports) == [0, 3]


@pytest.mark.soak
@pytest.mark.parametrize(
    "launcher",
    [
        ["ddplaunch", "--nproc-per-node=2", "--rdzv-id=same"],
        ["torchrun", "--nproc-per-node=2", "--standalone"],
    ],
    ids=lambda words: words[0],
)
def test_ranks_agree_on_an_id_that_is_new_for_each_run(launcher):
    env = {"DDPLAUNCH_RUN_ID": "inherited"}
    first, second = (
        ids(succeeded(run(*launcher, write("t.py", SAY_ID), env=env)).out) for _ in "12"
    )
    assert (len(first), len(set(first)), len({*first, *second, "inherited"})) == (2, 1, 3)


def test_lost_lead_leaves_a_report(hosts):
    command = ["ddplaunch", "--nnodes=2", *ENDPOINT, "--log-dir=logs", "--no-python", "sh", "-c"]
    lead, other = (hosts.start(h, *command, f"echo up; {UNTIL_GO}") for h in ("gpu08", "gpu09"))
    other.wait_for("up\n")
    os.kill(lead.process.pid, 9)
    assert other.finish().status == 1
    failure = json.loads(Path("logs/report.json").read_text())["attempts"][-1]["failure"]
    assert (failure["kind"], failure["hosts"]) == ("lost node", ["gpu08"])
