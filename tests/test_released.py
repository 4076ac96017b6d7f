"""What was written against a release, or stored by it, still works."""

import json
import shutil
from pathlib import Path

import pytest
from support.processes import ROOT, ddplaunch, succeeded

from ddplaunch.cli.run import build_parser
from ddplaunch.cli.sbatch import HELP
from ddplaunch.jobs.jobfile.directives import KNOWN

pytestmark = pytest.mark.local

RELEASES = sorted((ROOT / "tests/cases").glob("released-*"))
WORKS = "the released interface works {job} %j $HOME\n"


@pytest.fixture(autouse=True, params=RELEASES, ids=lambda folder: folder.name)
def _in_a_copy(request, _own_folder_and_processes):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)


@pytest.mark.core
def test_program_runs_and_opens_its_checkpoint():
    result = succeeded(ddplaunch("--nproc-per-node=2", "program.py"))
    assert result.out == "the released interface works\n"


def test_every_flag_is_still_there():
    known = {
        *build_parser().format_help().replace(",", " ").split(),
        *HELP.replace(",", " ").split(),
    }
    known |= {f"--{name}" for name in KNOWN}
    assert set(Path("flags.txt").read_text().split()) <= known


@pytest.mark.core
def test_yaml_gives_the_same_job_file():
    def lines(text):
        return [line for line in text.splitlines() if not line.startswith("# ")]

    printed = succeeded(ddplaunch("sbatch", "--config=job.yaml")).out
    assert lines(printed) == lines(Path("job.sbatch").read_text())


@pytest.mark.full
def test_job_file_runs(cluster):
    job_id = cluster.slurm("sbatch", "--parsable", "--wait", "job.sbatch").strip()
    assert WORKS in Path(f"released-{job_id}.out").read_text()


def test_report_only_gains_keys(hosts):
    def within(old, new):
        if isinstance(old, dict):
            return all(key in new and within(value, new[key]) for key, value in old.items())
        if isinstance(old, list):
            return len(old) == len(new) and all(map(within, old, new))
        return old == new

    stored = json.loads(Path("report.json").read_text())
    hosts.run("gpu08", "ddplaunch", "--log-dir=.", "--no-python", "sh", "-c", "exit 3")
    written = json.loads(Path("report.json").read_text())
    assert written != stored
    assert within(stored, written), written
