"""`status`, `logs` and `resubmit` on real Slurm. Shell stands in for training, to save time."""

import json
import os
import re
import shutil
import stat
import sys
from pathlib import Path

import pytest
from support.history import History, commit_all, facts, program, state_files
from support.processes import UNTIL_GO, wait_until, write

pytestmark = pytest.mark.local


@pytest.fixture
def history(cluster):
    return History(cluster)


def test_sweep_is_shown_read_and_resubmitted_also_once_slurm_has_forgotten_it(history):
    task = program("task", 'echo "ran $*"; [[ -e mended ]] || exit "$4"')
    setup = '[[ $SLURM_ARRAY_TASK_ID != 2 || -e mended ]] || { echo "no such module"; false; }'
    flags = ["--sweep=code=0,3,5,7", "--max-restarts=1", "--env=KEY=hunter2", "--setup", setup]
    job = history.submit(
        *flags, "--output=%j-%N.log", "--hold", "--no-python", task, "-t", "hf_abc"
    )
    assert facts(history.tasks(), "state", "reason") == [("pending", "JobHeldUser")] * 4
    assert "Add -f" in history.run("logs", f"{job}_0").err
    assert f"scancel {job}_0" in history.run("resubmit", job).err
    history.cluster.slurm("scancel", f"{job}_3")
    history.release(job)

    shown = ("values", "state", "status", "restarts")
    expected = [({"code": "0"}, "completed", 0, 0), ({"code": "3"}, "failed", 3, 1)]
    # With nobody to ask, only what ddplaunch itself saw is known.
    never_launched = [({"code": code}, "unknown", None, 0) for code in "57"]
    assert facts(history.tasks(env=history.forgetful()), *shown) == expected + never_launched
    tasks = history.tasks(job)
    assert facts(tasks[:3], *shown) == [*expected, ({"code": "5"}, "failed", 1, 0)]
    assert re.fullmatch(r"rank 0 on gpu\d+ exited with status 3", tasks[1]["reason"])
    assert tasks[2]["reason"] == "no such module"
    assert history.tasks(job, env=history.forgetful())[:3] == tasks[:3]
    assert tasks[3]["state"] == "cancelled"

    assert "\n[1] ran -t hf_abc --code 3\n" in history.out("logs", job)
    assert history.run("logs", f"{job}_2", "-f", env=history.forgetful())[:2] == (
        1,
        "no such module\n",
    )
    assert "Choose from 0-3" in history.run("logs", f"{job}_4").err
    for path in state_files():
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
        assert path.is_dir() or not re.search("hunter2|hf_abc|PATH", path.read_text())

    write("mended", "")
    first = json.loads(history.out("resubmit", f"{job}_1", "--json", cwd="/"))["job_id"]
    second = json.loads(history.out("resubmit", job, "--failed", "--json"))["job_id"]
    history.release(first)
    history.release(second)
    assert facts(history.tasks()[4:], "id", "state", "values") == [
        (f"{first}_1", "completed", {"code": "3"}),
        (f"{second}_2", "completed", {"code": "5"}),
        (f"{second}_3", "completed", {"code": "7"}),
    ]
    nothing = history.run("resubmit", job, "--failed")
    assert nothing.status == 1 and "nothing was submitted" in nothing.err

    assert facts(history.tasks(job), "id", "state", "resubmitted_as")[:2] == [
        (f"{job}_0", "completed", None),
        (f"{job}_1", "completed", f"{first}_1"),
    ]
    assert re.findall(r"(?m)^(\d+)_\d .* completed", history.out("status", "task")) == [job] * 4

    kept = Path(tasks[0]["job_file"])
    kept.write_text(kept.read_text().replace("hunter2", "other"))
    assert "add --new-code" in history.run("resubmit", f"{job}_0").err
    assert not history.cluster.slurm("squeue", "-h")


@pytest.mark.parametrize("launch", ["ddplaunch", "srun --ntasks-per-node=1 ddplaunch"])
def test_array_written_by_hand_is_shown_read_and_resubmitted(history, launch):
    program("task", 'echo "$2 $SLURM_JOB_NUM_NODES $SLURM_GPUS_ON_NODE"; [[ $6 = 1 || -e ok ]]')
    text = f"""#SBATCH --gpus-per-node=1 --nodes=2 -J 'a|b'
        {launch} --placeholders --device cpu --no-python ./task \\
            --out '{{name}}/{{job}}/{{task}}/{{lr}}' --steps 5 --lr $((SLURM_ARRAY_TASK_ID + 1))
        echo over"""
    options = ["--hold", "--array=0-1", "job.sh"]
    job = history.by_hand(text, *options)
    assert facts(history.tasks(), "id", "state") == [(f"{job}_{n}", "pending") for n in "01"]
    history.release(job)

    for env in (history.forgetful(), None):  # Slurm itself says COMPLETED of both
        assert facts(history.tasks(env=env), "name", "values", "state") == [
            ("a|b", {"lr": "1"}, "completed"),
            ("a|b", {"lr": "2"}, "failed"),
        ]
    assert history.out("logs", f"{job}_0").count(f"a|b/{job}/0/1 2 1\n") == 2
    write("ok", "")
    again = history.run("resubmit", job, "--failed", "--follow")
    new = re.search(r"Submitted batch job (\d+)", again.err)[1]
    assert (again.status, again.out.count(f"[1] a|b/{new}/1/2 2 1\n")) == (0, 2), again
    assert "[0]" not in again.out


def test_with_no_accounting_a_resubmission_keeps_the_resources_and_says_which(history):
    text = (
        "#SBATCH --out=%x-%j.log -c 2\nddplaunch --no-python sh -c 'sleep 1; echo $SLURM_JOB_NAME'"
    )
    typed = ["-J", "two words", "--exclude=gpu08", "-t", "7", "--gres=gpu:1", "--exclusive=user"]
    history.wait(job := history.by_hand(text, *typed, "job.sh"))
    again = history.run("resubmit", job, "--follow", "--time", "9m")
    assert again.status == 0 and again.out.endswith("\ntwo words\n"), again
    assert "--exclude=gpu08" in again.err and "any other option there is lost" in again.err
    new = re.search(r"Submitted batch job (\d+)", again.err)[1]
    for name in ("ExcNodeList", "NumCPUs", "OverSubscribe", "TresPerNode"):
        assert history.field(new, name) == history.field(job, name)
    assert history.field(new, "TimeLimit") == "00:09:00"
    assert history.out("logs", new, env=history.forgetful()) == again.out


@pytest.mark.full
def test_running_task_is_followed_alone_across_a_requeue_and_its_restarts_are_counted(history):
    shell = f"""
        echo "start ${{SLURM_RESTART_COUNT:-0}} try $TORCHELASTIC_RESTART_COUNT of $2"
        [[ $TORCHELASTIC_RESTART_COUNT = 1 || $2 = 0 ]] || exit 1
        [[ $SLURM_RESTART_COUNT ]] && exit 6
        {UNTIL_GO}"""
    flags = ["--sweep=n=0,1,0", "--hold", "--max-restarts=1"]
    job = history.submit(*flags, "--no-python", program("t", shell))
    follower = history.start("logs", "-f", f"{job}_1")
    follower.wait_for("pending")
    history.cluster.slurm("scontrol", "release", job)
    follower.wait_for("start 0 try 1")
    running = [("running", 1)]
    wait_until(lambda: facts(history.tasks(f"{job}_1"), "state", "restarts") == running, running)
    history.cluster.slurm("scontrol", "requeue", f"{job}_1")
    result = follower.wait()
    assert result.status == 6 and "forgotten" not in result.err and "of 0" not in result.out
    assert re.findall("(?m)^start (. try .)", result.out) == [
        f"{start} try {attempt}" for start in "01" for attempt in "01"
    ]
    assert facts(history.tasks(), "state", "restarts", "requeues") == [
        ("running", 0, 0),
        ("failed", 2, 1),
        ("running", 0, 0),
    ]


def test_job_that_a_cancel_ends_with_status_0_is_not_called_completed(history):
    task = program("task", "trap 'exit 0' TERM; echo ready; sleep 600 & wait")
    job = history.submit("--output=log", "--no-python", task)
    wait_until(lambda: "ready" in history.run("logs", job).out, "its start")
    history.cluster.slurm("scancel", job)
    history.wait(job)
    assert facts(history.tasks(env=history.forgetful()), "state") == [("stopped",)]
    assert facts(history.tasks(), "state") == [("cancelled",)]


def test_log_warns_of_edits_and_of_another_python_only_where_there_are_some(history):
    for name in ("lib/model.py", "lib/touched.py", "conf.yaml", "notes.md"):
        write(name, "before")
    task = program("task.sh", f"echo ran; {UNTIL_GO}; rm go; exit 1")
    commit = commit_all()
    program("other/python", "")
    setup = ["--no-snapshot", "--setup", "source env.sh", "--hold", "--no-python"]
    write("env.sh", "true")
    quiet = history.submit(*setup, task)
    for name, text in {"lib/touched.py": "before", "notes.md": "after", "out/a.yaml": ""}.items():
        write(name, text)
    history.cluster.slurm("scontrol", "release", quiet)
    wait_until(lambda: "ran" in history.run("logs", quiet).out, "its start")
    write("lib/touched.py", "edited while it runs")
    write("go", "")
    history.wait(quiet)
    assert "warning" not in history.out("logs", quiet)

    write("env.sh", "PATH=$PWD/other:$PATH")
    job = history.submit(*setup, task)
    write("lib/model.py", "afterr")
    Path("conf.yaml").unlink()
    history.cluster.slurm("scontrol", "release", job)
    wait_until(lambda: "has changed" in history.run("logs", job).out, "a warning while it runs")
    write("go", "")
    history.wait(job)
    log = history.out("logs", job)
    assert re.search(f"warning: .* at commit {commit[:10]}.*: conf.yaml, lib/model.py\\. ", log)
    assert "other/python first on PATH, but the job runs" in log
    assert log.splitlines()[-1].startswith("ddplaunch: failed: ")
    assert f"Commit: {commit}, with uncommitted changes\n" in history.out("status", job)
    assert f"Changed since job {job}: conf.yaml, lib/model.py." in history.run("resubmit", job).err


def test_job_runs_although_its_record_cannot_be_written_and_status_asks_slurm(history):
    env = {"XDG_STATE_HOME": write("a-file", "")}
    result = history.run("sbatch", "--follow", "--no-python", "echo", "ran", env=env)
    assert result.status == 0 and result.out.endswith("\nran\n")
    job = re.search(r"warning: job (\d+) is not recorded .*XDG_STATE_HOME", result.err)[1]
    assert facts(history.tasks(job, env=env), "state") == [("completed",)]
    assert history.out("logs", job, env=env) == result.out


def test_refusal_inside_a_job_is_recorded_and_its_arguments_bar_a_resubmission(history):
    job = history.by_hand('exec ddplaunch "$1"', "job.sh", "trian.py", "hunter2")
    history.wait(job)
    Path(f"slurm-{job}.out").unlink()
    (task,) = history.tasks(env=history.forgetful())
    assert (task["state"], task["status"], task["job_file"]) == (
        "failed",
        2,
        f"{Path.cwd()}/job.sh",
    )
    assert task["reason"].startswith("there is no script 'trian.py'")
    assert "reads arguments" in history.run("resubmit", job).err


def test_calls_to_slurm_do_not_grow_with_the_jobs_and_none_is_needed(history):
    jobs = [history.submit("--hold", "--array=0-49", "--no-python", "true") for _ in range(3)]
    for name in ("scontrol", "squeue", "sacct"):
        program(f"bin/{name}", f'echo {name} >> calls; PATH=${{PATH#*:}} exec {name} "$@"')
    history.cluster.slurm("scancel", *(f"{job}_7" for job in jobs))
    env = {"PATH": f"{Path.cwd()}/bin:{history.cluster.env['PATH']}", "SQUEUE_PARTITION": "low"}
    states = [task["state"] for task in history.tasks(env=env)]
    assert (states.count("cancelled"), states.count("pending")) == (3, 147)
    calls = Path("calls").read_text().split()
    assert calls[:2] == ["scontrol", "squeue"] and calls[2:] in ([], ["sacct"])

    folded = history.out("status", env=env).splitlines()
    assert re.fullmatch(rf"{jobs[0]}_\[0-49\] .* 50 tasks .* 49 pending, 1 cancelled", folded[1])
    assert [line.split()[0] for line in folded[2::2]] == [f"{job}_7" for job in jobs]

    history.command, bare = "env", [f"PATH={Path(sys.executable).parent}", "ddplaunch"]
    result = history.run(*bare, "status", "--all")
    assert result.out.count(" unknown ") == 147 and "from their records alone" in result.err
    assert "cannot tell whether" in history.run(*bare, "resubmit", jobs[0], "--failed").err


@pytest.mark.full
def test_job_that_cannot_requeue_for_want_of_scontrol_is_warned_at_its_start(history):
    Path("bin").mkdir()
    os.symlink(shutil.which("srun", path=history.cluster.env["PATH"]), "bin/srun")
    write("t.py", "import ddplaunch\nddplaunch.init().requeue()")
    job = history.by_hand(f"PATH=$PWD/bin exec {sys.executable} -m ddplaunch t.py", "job.sh")
    history.wait(job)
    log = history.out("logs", job)
    assert re.search("(?s)warning: scontrol is not on PATH.*not requeued: .*not on PATH", log)
    assert "--requeue" not in log
    assert facts(history.tasks(env=history.forgetful()), "id", "state") == [(job, "failed")]


def test_success_of_one_task_that_runs_alone_hides_no_failure_of_another(history):
    task = program("task", "(( SLURM_NODEID )) && exit 5; sleep 1")
    line = f"srun -K0 ddplaunch --standalone --no-python {task} || true"
    job = history.by_hand(line, "-N2", "job.sh")
    history.wait(job)
    assert facts(history.tasks(), "state", "status") == [("failed", 5)]
