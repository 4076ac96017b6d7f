"""`ddplaunch usage`, on runs whose true costs are known."""

import json
import re
from pathlib import Path

import pytest
from support.gpus import standin
from support.history import History, runs
from support.processes import Running, ddplaunch, succeeded, wait_until, write

from ddplaunch.jobs.history import records, usage
from ddplaunch.jobs.history.usage import TaskUsage
from ddplaunch.report.usage import AttemptTimes, GpuUsed, NodeUse, RankUse, UsageBook

pytestmark = pytest.mark.local

MB = 1 << 20
# The script measures its own phases, since a busy machine stretches them.
PHASES = """
    import json, os, time, torch, ddplaunch
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], 0.1)

    class Slow:
        def __reduce__(self):
            time.sleep(3)
            return int, ()

    def train(seconds):
        until = time.time() + seconds
        while time.time() < until:
            optimizer.step()
            time.sleep(0.05)

    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        time.sleep(2)
        print(time.time(), flush=True)
        train(3)
        time.sleep(8)
        train(2)
        torch.save(Slow(), "saved")
        train(4)
        print(time.time(), flush=True)
        os._exit(1)
    print(time.time(), flush=True)
    train(3)
    os._exit(0)  # Python's exit would take its time, on a busy machine.
"""
COSTS = """
    import os, time
    shared = b"x" * (400 << 20)
    if is_child := not os.fork():
        own = b"x" * (300 << 20)
    while time.process_time() < 4:
        pass
    time.sleep(4)
    os._exit(0) if is_child else os.wait()
"""


def last_job():
    return runs()[-1]["job_id"]


def figures():
    return json.loads(succeeded(ddplaunch("usage", "--json", last_job())).out)


@pytest.mark.full
def test_time_is_divided_and_what_a_crash_undid_is_lost():
    result = succeeded(ddplaunch("--max-restarts=1", write("t.py", PHASES)))
    _, crashed, again = map(float, result.out.split())
    seconds = figures()["seconds"]
    assert seconds.pop("starting") > 2
    true = {"queued": 0, "training": 8, "saving": 3, "stalled": 8, "lost": 4 + again - crashed}
    assert seconds == pytest.approx(true, abs=3)


@pytest.mark.full
def test_cpu_and_memory_count_children_and_shared_pages_once_and_agree_with_sacct(accounted):
    history = History(accounted)
    job = history.submit("-N2", "--mem=2G", write("t.py", COSTS))
    accounted.await_accounted(job)
    found = json.loads(history.out("usage", "--json", job))
    assert (found["version"], [rank["rank"] for rank in found["ranks"]]) == (1, [0, 1])
    assert len({rank["host"] for rank in found["ranks"]}) == 2
    for rank in found["ranks"]:
        assert rank["cpu_seconds"] == pytest.approx(8, rel=0.15)
        assert rank["peak_memory_bytes"] == pytest.approx(700 * MB, rel=0.15)
    shown = accounted.slurm("sacct", "-nP", "-j", job, "-o", "TotalCPU,ElapsedRaw").split()[0]
    minutes, seconds, elapsed = map(float, re.split("[:|]", shown))
    assert found["cpu_seconds"] == pytest.approx(60 * minutes + seconds, rel=0.15)
    ran_s = sum(found["seconds"].values()) - found["seconds"]["queued"]
    assert ran_s == pytest.approx(elapsed, rel=0.15, abs=2)


def test_short_run_gets_no_advice():
    succeeded(ddplaunch("--no-python", "true"))
    assert "no advice: a run of under 60 s" in ddplaunch("usage", last_job()).out


@pytest.mark.full
def test_long_job_ends_with_a_line_and_its_advice_can_be_pasted():
    script = write("t.py", "import time; held = b'x' * (1000 << 20); time.sleep(61)")
    succeeded((launch := Running(["ddplaunch", script])).finish())
    err = launch.whole_err
    assert re.search(r"ddplaunch: .*training 0:01:\d\d; at most 1.[0-4] GB on a node.*\n\Z", err), (
        err
    )
    flags = re.search("Next time: (.*)", ddplaunch("usage", last_job()).out)[1].split()
    assert flags[1:] == ["--cpus-per-task=1", "--time=00:02:00"]
    assert 1250 <= int(re.fullmatch(r"--mem=(\d+)M", flags[0])[1]) <= 1800
    assert f"#SBATCH {flags[0]}" in succeeded(ddplaunch("sbatch", *flags, script)).out


def test_running_job_has_figures_and_a_page_that_fetches_nothing_and_keeps_text_as_text():
    launch = Running(["ddplaunch", write("<img src=x>.py", "import time; time.sleep(600)")])
    launch.wait_for("1 rank")
    wait_until(lambda: ddplaunch("status", "--json").out.count("job_id"), "its record")
    wait_until(lambda: figures()["ranks"], "its first figures")
    assert "has not completed" in succeeded(ddplaunch("usage", "--html=u.html", last_job())).out
    page = Path("u.html").read_text()
    assert ("<svg" in page, "&lt;img src=x&gt;" in page) == (True, True)
    assert not re.search(r"<img|<script|https?:|@import", page)
    result = ddplaunch("usage", "--html=no/u.html", last_job())
    assert result.err.endswith("No such file or directory. Name another file.\n")


def test_time_is_added_up_over_requeues(cluster):
    script = """
        import os, time, ddplaunch
        ctx = ddplaunch.init()
        began = time.process_time()
        while time.process_time() < began + 2:
            pass
        if "SLURM_RESTART_COUNT" not in os.environ:
            ctx.requeue()
    """
    history = History(cluster)
    history.wait(job := history.submit("--requeue", write("t.py", script)))
    found = json.loads(history.out("usage", "--json", job))
    assert found["seconds"]["queued"] > 9  # Slurm holds a requeued job for so long.
    assert (found["seconds"]["lost"] > 0, 4 <= found["ranks"][0]["cpu_seconds"] < 6) == (True, True)


@pytest.mark.standin
def test_gpus_are_asked_through_nvml():
    script = write("t.py", "import time, torch; torch.ones(1, device='cuda'); time.sleep(4)")
    succeeded(ddplaunch(script, env=standin(STANDIN_BUSY="90,0")))
    gpus = figures()["gpus"]
    assert [(gpu["gpu"], gpu["utilisation"]) for gpu in gpus] == [("0", 90), ("1", 0)]
    assert gpus[0]["peak_memory_bytes"] > 0


def report(now, ranks, gpus=(), node_bytes=8 << 30):
    return NodeUse(0, AttemptTimes(1, now, 2), ranks, gpus, 1, node_bytes, 1, 50)


@pytest.mark.unit
def test_advice_names_an_idle_gpu_and_a_loader_that_starves_one():
    ranks = [RankUse(0, "a", 400, MB, 4, 3, 2.9), RankUse(1, "a", 100, MB, 1, 0, 0)]
    gpus = [GpuUsed("a", "0", 40, MB), GpuUsed("a", "1", 1, MB)]
    (book := UsageBook("lead", 2, 4)).take("lead", "a", report(3602, ranks, gpus))
    seconds = {"queued": 9999, "training": 3600, "lost": 9999}
    advice = usage.advise([TaskUsage(None, [], seconds, ranks, gpus, [], [book.record()])])
    flags = ["--mem=11G", "--cpus-per-gpu=8", "--time=01:15:00", "", ""]
    assert [each.flag for each in advice] == flags
    assert advice[3].reason.startswith("the loader workers of rank 0 use all their CPUs")
    assert advice[4].reason.startswith("GPU 1 on a stayed idle")


@pytest.mark.unit
def test_week_on_a_thousand_ranks_makes_a_small_record_that_keeps_the_peak():
    book, week_s = UsageBook("0", 8, 4), 7 * 86400
    for node in range(125):
        ranks = [RankUse(8 * node + n, f"gpu{node}", 1e6, 1 << 33, 4, 3, 3) for n in range(8)]
        gpus = [GpuUsed(f"gpu{node}", str(n), 90, 1 << 35) for n in range(8)]
        book.take(str(node), f"gpu{node}", report(2, ranks, gpus))
    for now in range(10, week_s, 100):
        book.take("0", "gpu0", report(now, ranks[:0], node_bytes=(1 + 98 * (now == 5010)) << 30))
    (folder := records.JobFolder.of("1", "")).write(records.USAGE, record := book.record())
    assert Path(folder.path, f"{records.USAGE}.json").stat().st_size < MB
    assert max(point.node_bytes for point in record.points) == 99 << 30
