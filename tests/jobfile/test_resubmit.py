"""Fixing a job and submitting it again, as a user under cgroups, at a site with accounting."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from support.history import History, commit_all, facts, program
from support.processes import succeeded, wait_until, write

pytestmark = pytest.mark.local


def as_users(*names):
    """git refuses a repository that belongs to another user."""
    subprocess.run(["chown", "-R", "nobody", *names], check=True)


def test_fix_and_resubmit_with_new_code_and_resources_and_waiting_jobs_follow(accounted):
    history = History(accounted)
    write("train.py", "import sys; print('old', sys.argv[1]); assert sys.argv[-1] == '1'")
    commit_all()
    as_users(".")
    flags = ["--hold", "--begin=now", "--time=5", "--mem-per-cpu=100", "--placeholders"]
    job = history.submit(*flags, "--sweep=seed=1,2", "train.py", "{first_job}")
    after = history.submit("-d", f"afterok:{job}", "--no-python", "echo", "evaluated")
    paired = history.submit("-d", f"aftercorr:{job}", "--array=0-1", "--no-python", "true")
    history.release(job)
    write("train.py", "import sys; print('fixed', sys.argv[1])")

    same = history.run("resubmit", job, "--failed", "--follow", "--mem", "300M")
    assert (same.status, f"[1] old {job}\n" in same.out) == (1, True), same
    assert "as it was submitted" in same.err and "Changed since: train.py." in same.err
    calls = [history.start("resubmit", "--failed", job, "--new-code", "-t", "7m") for _ in "ab"]
    first, second = sorted(call.wait() for call in calls)
    assert (first.status, second.status, "nothing was submitted" in second.err) == (0, 1, True)
    assert "runs the code as it is now" in first.err
    new = re.search(r"Submitted batch job (\d+)", first.out)[1]
    assert [history.field(new, n) for n in ("TimeLimit", "MinMemoryNode")] == ["00:07:00", "300M"]
    assert history.out("logs", "-f", after).endswith("\nevaluated\n")
    assert history.out("logs", new).endswith(f"\nfixed {job}\n")
    succeeded(history.run("logs", "-f", paired))

    accounted.await_accounted(after)
    again = history.resubmit(after)  # What it waited for has succeeded by now.
    assert history.run("logs", "-f", again).status == 0


def test_resubmission_takes_slurms_own_record_of_the_command_line(accounted):
    history = History(accounted)
    typed = ["-J", "two words", "-x", "gpu08", "--mem=200", "--comment", "a b", "-H"]
    job = history.by_hand('ddplaunch --no-python echo "got $2"', *typed, "job.sh", "x", "$y")
    history.release(job)
    accounted.await_accounted(job)
    new = history.resubmit(job)
    assert history.out("logs", "-f", new).endswith("\ngot $y\n")
    shown = accounted.slurm("squeue", "-h", "-t", "all", "-j", new, "-o", "%j|%x|%m|%k|%h")
    assert shown == "two words|gpu08|200M|a b|OK\n"


def test_work_whose_end_is_not_known_is_not_run_again_nor_taken_for_anothers(accounted):
    history = History(accounted)
    elsewhere = f"--env=XDG_STATE_HOME={Path.cwd()}/other"
    unseen = history.submit(elsewhere, "--no-python", "true")
    seen = history.submit("--no-python", "true")
    for job in (unseen, seen):
        accounted.await_accounted(job)
    accounted.forget()
    accounted.stop_accounting()
    refused = history.run("resubmit", unseen, "--failed")
    assert (refused.status, "sacct gives no answer" in refused.err) == (1, True), refused
    passed_over = history.run("resubmit", unseen, "--failed", env=history.forgetful())
    assert (passed_over.status, f"these ended: {unseen}." in passed_over.err) == (1, True)
    accounted.start_accounting()

    # Another user's jobs get the same ids, and fail.
    for job in (unseen, seen):
        assert accounted.slurm("sbatch", "--parsable", "-J", "true", "--wrap=false").strip() == job
    wait_until(lambda: "FAILED" in accounted.slurm("sacct", "-nX", "-j", seen), "its accounting")
    assert facts(history.tasks(), "id", "state") == [(unseen, "completed"), (seen, "completed")]


def test_job_that_shrank_is_followed_to_its_end_after_slurm_has_forgotten_it(accounted):
    history = History(accounted)
    shrink = "scontrol update JobId=$SLURM_JOB_ID NodeList=$SLURMD_NODENAME; exit 3"
    job = history.submit("-N2", f"--setup={shrink}", "--no-python", "true")
    wait_until(lambda: "FAILED" in accounted.slurm("sacct", "-nX", "-j", job), "its accounting")
    accounted.forget()
    assert history.run("logs", "-f", job).status == 3


@pytest.mark.full
def test_job_that_a_sibling_cluster_ran_is_listed_once_and_not_run_again(accounted):
    accounted.add_sibling()
    history = History(accounted)
    accounted.slurm("scontrol", "update", "PartitionName=main", "State=DOWN")
    result = succeeded(
        history.run("sbatch", "--follow", "--no-python", "printenv", "SLURM_CLUSTER_NAME")
    )
    assert result.out.endswith("\nfar\n")
    for env in (None, history.forgetful()):
        (task,) = history.tasks(env=env)
        assert task["state"] == "completed"
        assert (
            "nothing was submitted" in history.run("resubmit", task["id"], "--failed", env=env).err
        )


def test_full_state_folder_starts_no_copy(cluster):
    history, state = History(cluster), os.environ["XDG_STATE_HOME"]
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "none", state], check=True)
    try:
        history.wait(job := history.submit("--no-python", "false"))
        subprocess.run(["cp", "/dev/zero", f"{state}/filler"], capture_output=True)
        result = history.run("resubmit", job, "--failed")
        assert (result.status, "No space left" in result.err) == (1, True), result
        held = history.submit("--hold", "--no-python", "true")
        assert facts(history.tasks(), "id", "state") == [(job, "failed"), (held, "pending")]
    finally:
        subprocess.run(["umount", "--lazy", state], check=True)


def test_failed_launch_is_hidden_by_no_later_line_but_only_by_its_own_retry(cluster):
    history = History(cluster)
    task = program(
        "task", "[[ $SEED != 1 ]] && [[ $SEED || -e tried ]] || { touch tried; exit 4; }"
    )
    seeds = history.by_hand(
        f"for n in 1 0; do SEED=$n ddplaunch --no-python {task}; done", "job.sh"
    )
    assert history.run("logs", "-f", seeds).status == history.run("logs", "-f", seeds).status == 4
    assert facts(history.tasks(seeds), "state") == [("failed",)]
    Path("tried").unlink()
    retried = history.by_hand(f"until ddplaunch --no-python {task}; do :; done", "job.sh")
    assert history.run("logs", "-f", retried).status == 0
