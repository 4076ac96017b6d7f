"""A sweep that an earlier release stored is still shown, read and resubmitted."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from job_support import printed
from support.cluster import Cluster
from support.history import History, commit_all
from support.processes import ROOT, ddplaunch, succeeded, write

from ddplaunch.cli.main import COMMANDS
from ddplaunch.jobs.history.by_hand import job_file_digest

pytestmark = pytest.mark.local

SAMPLE = ROOT / "tests/cases/stored-afc63dc"
JOB_FILE = "stored-812.sbatch"


class Lab(Cluster):
    settings = {"ClusterName": "lab"}  # noqa: RUF012


@pytest.fixture
def kind_of_site():
    return Lab


@pytest.fixture(autouse=True)
def _in_a_copy(_own_folder_and_processes):
    """Move the sample from /project to the test's folder, which needs no mount point in /."""
    shutil.copytree(SAMPLE, ".", dirs_exist_ok=True)
    record = Path("state/ddplaunch/runs/812@lab/job.json")
    for path in (Path(JOB_FILE), *record.parent.iterdir()):
        path.write_text(path.read_text().replace("/project", os.getcwd()))
    # The digest covers those paths. It is replaced only if today's code gives the stored one.
    stored, moved = (job_file_digest(Path(top, JOB_FILE).read_text()) for top in (SAMPLE, "."))
    record.write_text(record.read_text().replace(stored, moved))
    shutil.move("state/ddplaunch", os.environ["XDG_STATE_HOME"])
    (snapshot,) = Path(".ddplaunch/snapshots").iterdir()
    (snapshot / "original").symlink_to("../../..")
    (snapshot / "startup").touch()  # This time marks when the snapshot was taken.


def test_both_tasks_are_shown_and_the_failed_one_runs_again_as_submitted(site):
    history = History(site)
    table = history.out("status", "812")
    assert re.search(r"(?m)^812_0 +stored .* lr=0.1 +completed ", table)
    assert re.search(r"(?m)^812_1 +stored .* lr=0.9 +failed .*Error: loss is nan$", table)
    assert history.out("logs", "812_0") == Path("stored-812_0.out").read_text()

    write("mended", "")
    job = json.loads(history.out("resubmit", "812", "--failed", "--json"))["job_id"]
    history.wait(job)
    assert f"\ncode as submitted --out runs/{job}/0.9 --lr 0.9\n" in history.out("logs", job)
    assert [(task["id"], task["state"]) for task in history.tasks(job)] == [
        (f"{job}_1", "completed")
    ]
    write("task.py", "print('new code')")
    assert history.out("logs", "-f", history.resubmit("812_1", "--new-code")).endswith("new code\n")


@pytest.mark.core
def test_yaml_gives_the_same_job_file():
    def lines(text):
        text = re.sub("/snapshots/[^/\n]+", "/snapshots/NAME", text)
        text = re.sub(r"(?m)^(# |export DDPLAUNCH_SNAPSHOT).*|(?<= )\S*/NAME/code/|\\$", "", text)
        return text.split()

    commit_all()
    assert lines(printed("--config=sweep.yaml")) == lines(Path(JOB_FILE).read_text())


def test_every_flag_is_still_there():
    helps = [ddplaunch("--help"), *(ddplaunch(command, "--help") for command in COMMANDS)]
    known = {flag for each in helps for flag in re.findall(r"--[\w-]+", succeeded(each).out)}
    assert set(Path("flags.txt").read_text().split()) <= known
