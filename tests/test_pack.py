"""Sweeps whose tasks share one job."""

import json
import os
import pty
import re
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.cluster import Job
from support.gpus import contexts, standin
from support.history import History, facts, runs
from support.processes import (
    SCRIPTS,
    UNTIL_GO,
    Running,
    clean_env,
    ddplaunch,
    succeeded,
    wait_until,
    write,
)
from support.reports import HOST, verdict_of

from ddplaunch.base.options import Recovery
from ddplaunch.comms.protocol import TaskEnded
from ddplaunch.lead.task_queue import TaskQueue

pytestmark = pytest.mark.local

# Each start leaves a line. Task 2 fails until it is mended, and those from `slow` on wait.
TASK = """
    import os, sys, time
    number, slow = int(sys.argv[-1]), int(os.environ.get("SLOW", 99))
    with open("ran", "a") as file:
        print(number, os.environ.get("SLURMD_NODENAME"), file=file)
    print("this is", number)
    while number >= slow and not os.path.exists("go"):
        time.sleep(0.05)
    assert number != 2 or os.path.exists("mended"), "bad value"
"""


def started():
    lines = Path("ran").read_text().splitlines() if Path("ran").exists() else []
    return [(int(line.split()[0]), line.split()[1]) for line in lines]


def start_counts():
    return Counter(number for number, _ in started())


def logs():
    return {int(path.stem): path.read_text() for path in Path().glob("*/*.out")}


@pytest.mark.core
def test_each_task_is_a_run_of_its_own_and_no_fault_spreads():
    script = """
        import os, random, signal, sys, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        assert not hasattr(torch, "mark")
        torch.mark, fault = True, sys.argv[-1]
        dist.all_reduce(total := torch.ones(1))
        if dist.get_rank() == 0:
            own = os.environ["DDPLAUNCH_RUN_ID"], random.random(), torch.rand(1).item()
            print("seen", sys.argv[1], total.item(), *own)
        elif fault == "hang":
            time.sleep(600)
        elif fault == "crash" or (fault, os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("once", "0"):
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
    """
    flags = "--nproc-per-node=4 --pack=2 --max-restarts=1 --stall-timeout=3 --placeholders".split()
    sweep = "--sweep=fault=none,hang,crash,once,none"
    result = ddplaunch(*flags, sweep, write("t.py", script), "out/{task}-{fault}")
    tasks = runs()
    assert facts(tasks, "task", "state", "restarts") == [
        (0, "completed", 0), (1, "failed", 1), (2, "failed", 1), (3, "completed", 1),
        (4, "completed", 0),
    ]  # fmt: skip
    assert result.status == tasks[1]["status"]
    assert verdict_of(result.err).startswith(f"2 of 5 tasks (1-2); in {tasks[1]['id']}, ")
    assert tasks[2]["reason"] == f"rank 1 on {HOST} was killed by SIGKILL"
    assert len(re.findall(r"(?m)^ddplaunch: \[\d/5\] ", result.err)) == 5
    seen = [re.findall("seen (.*)", logs()[number])[-1].split() for number in range(5)]
    assert [each[:2] for each in seen[::3]] == [["out/0-none", "2.0"], ["out/3-once", "2.0"]]
    assert [len(set(column)) for column in zip(*seen, strict=True)][2:] == [5, 5, 5]
    assert ddplaunch("logs", tasks[3]["id"]).out == logs()[3]
    usage = json.loads(ddplaunch("usage", "--json", tasks[4]["id"]).out)
    assert [rank["rank"] for rank in usage["ranks"]] == [0, 1]


def test_verify_judges_each_task():
    sweep = write("sweep", '\ufeff{"loop=": "plain"}\r\n\r\n{"loop=": "no_sampler"}')
    loops = (SCRIPTS / "verifying/loops.py").read_text().replace("argv[1]]", "argv[1][5:]]")
    flags = "--nproc-per-node=2", "--pack=2", "--verify", f"--sweep-file={sweep}"
    result = ddplaunch(*flags, write("t.py", loops))
    assert re.match(r"1 of 2 tasks \(1\); in \S+, \[same-data\]", verdict_of(result.err))
    assert "--verify found nothing" in logs()[0]


def test_killed_agent_or_preloader_fails_only_its_task():
    script = """
        import os, sys, time, psutil, torch
        if sys.argv[-1] == "template":
            psutil.Process().parent().parent().kill()
        elif sys.argv[-1] == "agent":
            launcher = psutil.Process().parents()[2]
            [agent for slot in launcher.children()[1:] for agent in slot.children()][0].kill()
            time.sleep(600)
    """
    result = ddplaunch("--pack=1", "--sweep=kill=agent,none,template,none", write("t.py", script))
    assert [run["state"] for run in runs()] == ["failed", *["completed"] * 3], result.err
    assert runs()[0]["reason"] == f"its agent on {HOST} ended with status 137"


def test_interrupt_stops_running_tasks_and_starts_no_more():
    command = "ddplaunch", "--nproc-per-node=2", "--pack=1", "--sweep=n=0,1,3,4,5"
    launch = Running([*command, write("t.py", TASK)], env={"SLOW": 1})
    wait_until(lambda: len(started()) == 3, "three starts")
    states = ["completed", "running", "running", "pending", "pending"]
    wait_until(lambda: [run["state"] for run in runs()] == states, runs)
    assert f"job {runs()[2]['id']}:\nrank 0" in ddplaunch("stacks").out
    launch.process.send_signal(signal.SIGINT)
    result = launch.finish()
    assert verdict_of(result.err) == "SIGINT stopped the sweep, with 4 tasks unfinished"
    assert (result.status, len(started())) == (130, 3)
    assert [run["state"] for run in runs()] == ["completed", *["failed"] * 4]


def test_terminal_shows_a_bar_and_only_the_failures():
    ours, theirs = pty.openpty()
    command = ["ddplaunch", "--pack=1", "--sweep=n=1,2,3", write("t.py", TASK)]
    subprocess.run(command, stderr=theirs, env=clean_env(), timeout=100)
    shown = os.read(ours, 1 << 16).decode()
    assert f"\r[{'#' * 10}{'.' * 20}] 1/3, 1 running, 0 failed" in shown
    assert ("(n=2)" in shown, "(n=1)" in shown) == (True, False)


@pytest.mark.standin
@pytest.mark.parametrize(
    ("flags", "shown"),
    [("--nproc-per-node=4 --pack=1", ["0", "1", "0", "1"]), ("--pack=2", ["0,1"] * 4)],
)
def test_slots_share_the_gpus_evenly_and_a_task_sees_only_its_own(flags, shown):
    script = """
        import os, torch, torch.distributed as dist
        dist.all_reduce(torch.ones(1, device=int(os.environ["LOCAL_RANK"])))
        print("sees", os.environ["CUDA_VISIBLE_DEVICES"], torch.cuda.device_count())
    """
    succeeded(ddplaunch(*flags.split(), "--sweep=n=0,1,2,3", write("t.py", script), env=standin()))
    seen = [re.search("sees (.*)", logs()[number])[1] for number in range(4)]
    assert seen == [f"{each} {each.count(',') + 1}" for each in shown]
    assert sorted(gpu for gpus in contexts().values() for gpu in gpus) == [0, 1]


@pytest.mark.standin
def test_slot_with_a_broken_gpu_is_given_up_and_its_task_runs_elsewhere():
    script = write("t.py", "import torch; torch.ones(1, device='cuda')")
    env = standin(STANDIN_BROKEN=f"{HOST}:1:214")
    result = succeeded(ddplaunch("--pack=1", "--sweep=n=0,1,2,3", script, env=env))
    assert result.err.count("its slot is given up") == 1
    assert [run["state"] for run in runs()] == ["completed"] * 4


@pytest.mark.unit
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--sweep=a=1", "needs a place for its tasks"),
        ("--pack=1", "--pack has no tasks"),
        ("--pack=2 --sweep=a=1", "has room for 1 rank"),
        ("--pack=1 --sweep=a", "'a' has no name or no value"),
        ("--pack=1 --sweep-file=t.py", "t.py, line 1: this is no JSON object"),
        ("--pack=1 --sweep=a=1 --tasks=4", "Pick from 0-0"),
        ("--pack=1 --sweep=a=1 --spare-nodes=1", "--pack contradicts --spare-nodes"),
        ("sbatch --pack=1", "pack has no tasks"),
        ("sbatch --pack=1 --sweep=a=1 --array=0", "not in an array"),
        ("sbatch -N2 --gpus-per-node=4 --pack=8 --sweep=a=1", "does not fit on a node that has 4"),
        ("sbatch --gres=gpu:1 --ntasks-per-node=4 --pack=2 --sweep=a=1", "needs as many GPUs"),
        ("sbatch -N2 --pack=2 --sweep=a=1", "does not fit on a node that has 1"),
    ],
)
def test_shape_that_cannot_work_is_refused(words, cause):
    result = ddplaunch(*words.split(), write("t.py", "pass").name)
    assert (result.status, cause in result.err, result.err.count("\n")) == (2, True, 1), result.err


@pytest.mark.unit
@given(st.data())
def test_queue_runs_every_task_to_one_end_whatever_befalls_its_slots(data):
    slots = data.draw(st.dictionaries(st.sampled_from("abc"), st.integers(1, 3), min_size=1))
    tasks, ends = range(data.draw(st.integers(1, 12))), Counter()
    queue = TaskQueue({"safe": 1, **slots}, dict.fromkeys(tasks), {}, Recovery())
    while [each for each in queue.hand_out() if each[0][0] in queue.gone] == [] and queue.running:
        assert len(set(queue.running.values()) - queue.ended.keys()) == len(queue.running)
        slot = data.draw(st.sampled_from(sorted(queue.running)))
        faults = ["bad slot", "lost"] * (slot[0] != "safe")
        how = data.draw(st.sampled_from(["ended", "requeued", *faults]))
        ends[queue.running[slot]] += how == "ended"
        for each in queue.lose(slot[0]) if how == "lost" else [slot]:
            queue.take(each, TaskEnded(each[1], how))
    assert (ends, queue.result("1").status) == (Counter(tasks), 0)


def test_commands_treat_the_tasks_as_an_arrays(cluster):
    history, script = History(cluster), write("t.py", TASK)
    flags = "-N2", "--ntasks-per-node=2", "--pack=1", "--sweep=n=0,1,2,3,4,5", "--hold"
    job = history.submit(*flags, "--sweep", "x=it's $(ls) \u00e9\n#PBS", script, "1")
    assert facts(history.tasks(job), "task", "state") == [(n, "pending") for n in range(6)]
    cluster.slurm("scancel", job)
    job = history.submit(*flags, script)
    history.release(job)
    states = [(n, "failed" if n == 2 else "completed", {"n": str(n)}) for n in range(6)]
    assert facts(history.tasks(job), "task", "state", "values") == states
    assert (history.field(job, "JobState"), len({host for _, host in started()})) == ("FAILED", 2)
    assert "this is 3\n" in history.out("logs", f"{job}_3")
    assert "[4] this is 4\n" in history.out("logs", job)
    assert f"{job}_5  completed" in history.out("usage", job)
    write("mended", "")
    again = history.run("resubmit", "--failed", "--follow", job)
    assert (again.status, "this is 2\n" in again.out) == (0, True), again
    assert start_counts() == Counter([*range(6), 2])
    assert [task["state"] for task in history.tasks(job)] == ["completed"] * 6


def test_values_stay_text_and_a_failure_after_the_tasks_is_not_hidden(cluster):
    text = "it's $(touch x) \u00e9\n#PBS -l \\"
    script = write("t.py", "import sys; print(ascii(sys.argv[1:]))")
    flags = "--follow", "--pack=1", "--on-success=exit 7", f"--sweep=x={text}"
    result = History(cluster).run("sbatch", *flags, script)
    assert (result.status, ascii(["--x", text]) in result.out) == (7, True), result


def test_two_sweeps_that_look_alike_both_run_once_over_a_requeue(cluster):
    write("mended", "")
    line = f"ddplaunch --pack 1 --sweep n=0,1 {write('t.py', TASK)}"
    requeue = "[ $SLURM_RESTART_COUNT ] || { scontrol requeue $SLURM_JOB_ID; sleep 600; }"
    job = cluster.submit("-N1", f"{line}\n{requeue}\n{line}", ".")
    succeeded(job.finish())
    assert (job.field("Restarts"), start_counts()) == ("1", {0: 2, 1: 2})


@pytest.mark.full
def test_warned_tasks_save_and_the_requeue_ends_them_with_the_same_weights(cluster):
    script = """
        import os, sys, time, torch, ddplaunch
        torch.manual_seed(number := int(sys.argv[-1]))
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        loader = torch.utils.data.DataLoader(torch.randn(64, 4), 2, shuffle=True)
        with open("ran", "a") as file:
            print(number, "-", file=file)
        folder = f"saves/{os.environ['DDPLAUNCH_RUN_ID']}"
        for step in ddplaunch.resumable(loader, folder, epochs=12, model=model, adam=optimizer):
            model(step.batch + torch.rand(4)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if number and "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
                open(f"training-{number}", "w").close()
                time.sleep(0.3)
        print("weights", model.weight.tolist())
    """
    flags = "--nproc-per-node=2", "--pack=1", "--sweep=n=0,1,2,3", write("t.py", script)
    succeeded(ddplaunch("--log-dir=steady", *flags))
    weights = {n: re.findall("weights.*", text) for n, text in logs().items()}
    Path("ran").unlink()
    job = Job(cluster, History(cluster).submit("--output=log", "--log-dir=cut/x", *flags), "log")
    wait_until(lambda: len(list(Path().glob("training-*"))) == 2, "two tasks in training")
    cluster.slurm("scancel", "--batch", "--signal=USR1", job.id)
    succeeded(job.finish())
    texts = {n: Path(f"cut/x/{n}.out").read_text() for n in range(4)}
    assert {n: re.findall("weights.*", text) for n, text in texts.items()} == weights
    assert (job.field("Restarts"), start_counts()) == ("1", {0: 1, 1: 2, 2: 2, 3: 1})
    assert ["resum" in texts[n] for n in range(4)] == [False, True, True, False]


@pytest.mark.full
def test_time_limit_requeues_tasks_that_do_not_listen(cluster):
    write("mended", "")
    line = f"SLOW=1 ddplaunch --pack 1 --sweep n=0,1,2 {write('t.py', TASK)}"
    wait = UNTIL_GO.replace("go", "moved")
    job = cluster.submit("-t 10", f"{wait}\n{line}\necho after $?", ".")
    wait_until(lambda: job.field("JobState") == "RUNNING", "its start")
    cluster.slurm("scontrol", "update", f"JobId={job.id}", "EndTime=now+35")
    write("moved", "")
    job.wait_for("requeueing job")
    write("go", "")
    assert re.findall("(?m)^after.*", job.finish().out) == ["after 0"]
    assert start_counts() == {0: 1, 1: 2, 2: 1}


@pytest.mark.full
def test_lost_nodes_tasks_go_to_other_slots(site):
    write("mended", "")
    line = f"SLOW=0 ddplaunch --node-timeout 5 --pack 1 --sweep n=0,1,2,3 {write('t.py', TASK)}"
    job = site.submit("-N3 -w gpu[08-10]", line, ".")
    wait_until(lambda: len(started()) == 3, "three starts")
    (moved,) = [number for number, host in started() if host == "gpu10"]
    site.crash("gpu10")
    job.wait_for("gpu10 was lost")
    write("go", "")
    succeeded(job.finish())
    assert (job.field("Restarts"), start_counts()) == ("0", Counter([0, 1, 2, 3, moved]))


@pytest.mark.full
def test_lead_that_is_cut_off_stops_its_tasks(site):
    line = f"SLOW=0 ddplaunch --node-timeout 5 --pack 1 --sweep n=0,1,3 {write('t.py', TASK)}"
    job = site.submit("-N2 -w gpu[08-09]", line, ".")
    wait_until(lambda: len(started()) == 2, "two starts")
    site.cut("gpu08")
    wait_until(lambda: "stopped the sweep, with 3 tasks unfinished" in job.log, lambda: job.log)
    assert len(started()) == 2


@pytest.mark.full
def test_trainer_tasks_that_share_a_folder_are_refused():
    flags = "--nproc-per-node=2", "--pack=1", "--sweep=n=0,1"
    result = ddplaunch(*flags, SCRIPTS / "resuming/with_trainer.py")
    assert re.match(r"1 of 2 tasks .*output.*--placeholders", verdict_of(result.err)), result.err


def test_each_sweep_in_an_salloc_shell_has_its_own_record(cluster):
    write("mended", "")
    line = f"ddplaunch --pack 1 --sweep n=0,1 {write('t.py', TASK)}"
    succeeded(cluster.start("head", "salloc", "-N2", "sh", "-c", f"{line} && {line}").finish())
    tasks = [run for run in History(cluster).tasks() if run["task"] is not None]
    assert [run["state"] for run in tasks] == ["completed"] * 4
    assert (len({run["job_id"] for run in tasks}), start_counts()) == (2, {0: 2, 1: 2})
