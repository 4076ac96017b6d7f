"""--check, --submit and --follow on real Slurm. Shell stands in for training, to save time."""

import json
import re
import signal
import sys
import textwrap
from pathlib import Path

import pytest
from job_support import CASES, printed, sbatch, write
from support.cluster import Job
from support.history import History
from support.processes import wait_until

pytestmark = pytest.mark.local


@pytest.fixture(autouse=True)
def _script(_own_folder_and_processes):
    write("train.py", "")


def start(cluster, *arguments, env=None, **how):
    env = {"XDG_CONFIG_HOME": Path.cwd(), **(env or {})}
    return cluster.start("head", "ddplaunch", "sbatch", *arguments, env=env, **how)


def running(shell):
    """The flags for a job that runs `shell` where it would run Python."""
    return ["--python", write("job.sh", f"#!/bin/bash\n{shell}\n", 0o755).absolute(), "train.py"]


def job_id(text):
    return re.search(r"Submitted batch job (\d+)", text)[1]


def test_submit_makes_the_log_folder_and_keeps_what_it_sent(cluster):
    folder = write("50%j a/train.py", "").parent.absolute()
    flags = [
        "--no-snapshot",
        "-J",
        "run",
        "--output",
        "logs/%u/%x 100%%-%5j.out",
        *running("echo hello"),
    ]
    result = start(cluster, "--submit", *flags, cwd=folder).finish()
    number = job_id(result.out)
    log, kept = (folder / "logs/root" / n for n in (f"run 100%-{number:0>5}.out", f"run-{number}"))
    assert result.out.splitlines()[1:] == [f"Log: {log}", f"Job file: {kept}.sbatch"]
    assert Job(cluster, number, log).finish()[:2] == (0, "hello\n")
    sent = cluster.slurm("scontrol", "write", "batch_script", number, "-")
    assert Path(f"{kept}.sbatch").read_text() == printed(*flags, cwd=folder) == sent


def test_awkward_text_reaches_squeue_and_the_script(cluster):
    write(
        "train.py",
        "import json, os, sys\nprint('got', json.dumps([os.environ['NOTE'], *sys.argv[1:]]))",
    )
    flags = ["--config", CASES / "awkward-text.yaml", "--comment", "a\\b \"c\" 'd' $(e) #f"]
    result = start(cluster, "--follow", *flags).finish()
    assert result.status == 0, result
    assert json.loads(re.search("^got (.*)", result.out, re.MULTILINE)[1]) == [
        'a $HOME `id` "quoted" value; end',
        *("--title", "two words", "$(date)", "*", "", "naïve 中文"),
    ]
    shown = cluster.slurm("squeue", "-h", "-t", "all", "-j", job_id(result.err), "-o", "%j|%k")
    assert shown == f"Zoë's run #2 (50%)|{flags[-1]}\n"


def test_check_asks_slurm_and_submits_nothing(cluster):
    result = start(cluster, "--check", "--hold", "-N2", "--gpus-per-node=4", "train.py").finish()
    assert result.status == 0 and "would accept" in result.err
    assert not cluster.slurm("squeue", "-h")


@pytest.mark.parametrize("action", ["--check", "--submit"])
def test_refusal_is_in_slurms_words_and_leaves_nothing(cluster, tmp_path, action):
    result = start(cluster, action, "-p", "nope", "--output", "a/b/%j.out", "train.py").finish()
    assert result.status == 1 and "sbatch: error: invalid partition specified: nope\n" in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_without_slurm_the_error_says_so():
    result = sbatch("--submit", "train.py", env={"PATH": Path(sys.executable).parent})
    assert result.status == 1 and "sbatch is not on PATH" in result.err


def test_callers_variables_neither_beat_the_file_nor_reach_the_job(cluster):
    env = {"SBATCH_TIMELIMIT": 5, "SBATCH_OUTPUT": "other", "SBATCH_ACCOUNT": "lab", "RANK": 3}
    env |= {"SBATCH_ERROR": "e", "SBATCH_ARRAY_INX": "0-1", "SBATCH_GRES": "gpu:2", "LOGNAME": "x"}
    env |= {"SBATCH_REQ_SWITCH": 2}
    flags = ["--gpus-per-node=1", "--switches=1", "--output=%u.out"]
    flags += running('echo "${RANK-none} $SLURM_JOB_ACCOUNT $SLURM_GPUS_ON_NODE" >&2')
    result = start(cluster, "--follow", "--time", "90m", *flags, env=env).finish()
    assert result[:2] == (0, "none lab 1\n")
    assert Job(cluster, job_id(result.err), "").field("Switches").startswith("1@")
    assert Job(cluster, job_id(result.err), "").field("TimeLimit") == "01:30:00"


def test_follow_shows_the_wait_then_the_log_across_a_requeue_then_the_status(cluster):
    shell = 'echo "try ${SLURM_RESTART_COUNT:-0}"; [[ $SLURM_RESTART_COUNT ]] && exit 7; sleep 600'
    follower = start(cluster, "--follow", "--hold", *running(shell))
    follower.wait_for("pending (JobHeld")
    number = job_id(follower.err)
    cluster.slurm("scontrol", "release", number)
    follower.wait_for("try 0")
    cluster.slurm("scontrol", "requeue", number)
    result = follower.finish()
    assert result.status == 7 and re.findall("try .", result.out) == ["try 0", "try 1"]
    assert f"job {number}: failed with status 7, after requeue 1" in result.err


@pytest.mark.full
def test_warning_signal_of_the_job_file_stops_the_script_which_requeues(cluster):
    script = """
        import os, time, ddplaunch
        ctx = ddplaunch.init()
        while "SLURM_RESTART_COUNT" not in os.environ:
            if ctx.should_stop():
                ctx.requeue()
            print("training", flush=True)
            time.sleep(0.2)
        print("resumed")
    """
    write("train.py", textwrap.dedent(script))
    follower = start(cluster, "--follow", "--setup", "true", "train.py")
    follower.wait_for("training")
    # What --signal=B:USR1 does, without the wait for a time limit.
    cluster.slurm("scancel", "--batch", "--signal=USR1", job_id(follower.err))
    result = follower.finish()
    assert result.status == 0 and re.search("training.*resumed", result.out, re.DOTALL), result
    assert "completed, after requeue 1" in result.err


def test_interrupt_detaches_and_leaves_the_job(cluster):
    follower = start(cluster, "--follow", "--hold", "train.py")
    follower.wait_for("pending")
    follower.process.send_signal(signal.SIGINT)
    result = follower.finish()
    assert result.status == 130 and f"scancel {job_id(result.err)}" in result.err
    assert cluster.slurm("squeue", "-h", "-o", "%T") == "PENDING\n"


def test_job_cancelled_before_it_ran_is_no_success(cluster):
    follower = start(cluster, "--follow", "--hold", "--array", "0-3", "train.py")
    follower.wait_for("pending")
    cluster.slurm("scancel", job_id(follower.err))
    result = follower.finish()
    assert result.status == 1 and "cancelled" in result.err


def test_follow_outlasts_a_controller_that_is_away_but_not_one_that_forgot_the_job(cluster):
    squeue = """#!/bin/bash
        echo >> calls
        (($(wc -l < calls) > 2)) || { echo "Unable to contact slurm controller" >&2; exit 1; }
    """
    path = f"{write('bin/squeue', squeue, 0o755).parent.absolute()}:{cluster.env['PATH']}"
    result = start(cluster, "--follow", "--hold", "train.py", env={"PATH": path}).finish()
    assert result.status == 1
    assert re.search(r"still waiting for Slurm: Unable .*\n.*job \d+: unknown", result.err)


def test_follow_tags_a_sweeps_lines_and_returns_its_first_failure(cluster):
    flags = ["--sweep", "status=0,4,5", "--array", "%2", *running('printf "ends $5"; exit "$5"')]
    result = start(cluster, "--follow", *flags).finish()
    assert result.status == 4
    assert sorted(result.out.splitlines()) == ["[0] ends 0", "[1] ends 4", "[2] ends 5"]
    assert Path(f"train-{job_id(result.err)}_2.out").read_text() == "ends 5"


def test_follow_finds_the_logs_that_a_template_names(cluster):
    header = "#!/bin/bash\n#SBATCH -o out/%N.log --error err/%j.log  # mine\n"
    write("mine.j2", header + "echo one; echo two >&2\n")
    result = start(cluster, "--follow", "--template", "mine.j2", "train.py").finish()
    assert result.status == 0 and sorted(result.out.split()) == ["one", "two"]


@pytest.mark.parametrize("option", ["--comment", "--job-name"])
def test_follow_takes_the_users_text_for_no_field_of_the_job(cluster, option):
    text = "x JobState=FAILED ExitCode=1:0"
    result = start(
        cluster, "--follow", option, text, "--output=log", *running("sleep 2; echo ran")
    ).finish()
    assert (result.status, result.out) == (0, "ran\n")


def test_json_describes_the_submission_and_stays_out_of_the_job(cluster):
    job = json.loads(start(cluster, "--json", "--submit", "--hold", "train.py").finish().out)
    assert job["job_id"] in cluster.slurm("squeue", "-h", "-o", "%i").split()
    assert "--json" not in Path(job["job_file"]).read_text()
    assert start(cluster, "--json", "train.py").finish()[:2] == (2, "")


def test_task_that_is_cancelled_while_it_waits_ends_its_follower_and_shows_as_cancelled(cluster):
    history, squares = History(cluster), ",".join(str(n * n) for n in range(1, 31))
    job = history.submit("-J", "squares", f"--array={squares}", "--begin=now+1hour", "train.py")
    follower = history.start("logs", "-f", f"{job}_[841,900]")
    follower.wait_for(f"job {job}_841,900: pending")
    cluster.slurm("scancel", f"{job}_841", f"{job}_900")
    assert (follower.finish().status, "cancelled" in follower.err) == (1, True)
    cluster.slurm("scancel", "-n", "squares")
    assert [task["state"] for task in history.tasks(job)] == ["cancelled"] * 30


def test_log_is_found_by_newer_patterns_and_when_it_shows_late(newer_cluster):
    history = History(newer_cluster)
    flags = "--hold", "--array=11", "--output=x-%b.out", "--setup=mv x-1.out hidden"
    follower = history.start("sbatch", "--follow", *flags, "--no-python", "echo", "ran")
    follower.wait_for("_11: pending")
    follower.process.send_signal(signal.SIGSTOP)  # It must not see the log before that is hidden.
    newer_cluster.slurm("scontrol", "release", re.findall(r"job (\d+)_11", follower.err)[0])
    wait_until(Path("hidden").exists, "the hidden log")
    follower.process.send_signal(signal.SIGCONT)
    follower.wait_for("completed")
    Path("hidden").rename("x-1.out")
    assert follower.finish().out.endswith("[11] ran\n")
