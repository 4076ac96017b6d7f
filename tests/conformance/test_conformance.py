"""A script that works under torchrun gives the same output, files and status under ddplaunch.

A case is `scripts/NAME.py` or the folder `scripts/NAME`, and it runs as `train.py`. A
`site-packages` folder in a case stands for installed packages. Ranks share their output under
torchrun, so a script prints each line with one write: `print("text\\n", end="")`.
"""

import shutil
import zipapp
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pytest
from support.processes import run, succeeded

pytestmark = pytest.mark.conformance

SCRIPTS = Path(__file__).parent / "scripts"
NAMES = sorted(path.stem for path in SCRIPTS.iterdir() if not path.name.startswith(("_", ".")))
TORCHRUN = ("torchrun", "--standalone", "--local-addr=127.0.0.1")
DDPLAUNCH = ("ddplaunch", "--device", "cpu")


@dataclass
class Extras:
    """What a case needs beyond a plain run of two ranks that succeeds."""

    command: str = "train.py"  # These words follow the launcher's common flags.
    ranks: int = 2
    env: dict = field(default_factory=dict)
    prepare: Callable[[Path], None] | None = None
    fails_with: str = ""  # The job must fail, with this text in torchrun's standard error.


def compile_pause_library(folder):
    if not shutil.which("c++"):
        pytest.skip("needs c++")
    succeeded(run("c++", "-shared", "-fPIC", "-o", "pause.so", "pause.cpp", cwd=folder))


def zip_app(folder):
    zipapp.create_archive(folder / "app", folder / "app.zip")
    shutil.rmtree(folder / "app")


EXTRAS = {
    "args_like_launcher_flags": Extras("train.py --device cuda -m --nproc-per-node=9 : -- -h"),
    "args_local_rank": Extras("train.py --local-rank=${local_rank} --out out-${local_rank}"),
    "exit_with_text": Extras(fails_with="no data was found"),
    "failure_peer_ignores_term": Extras(fails_with="the loss diverged"),
    "failure_peer_saves_in_handler": Extras(fails_with="the loss diverged"),
    "failure_recorded": Extras(fails_with="the loss diverged"),
    "failure_restarts": Extras("--max-restarts 1 train.py"),
    "failure_saves_at_exit": Extras(fails_with="the loss diverged"),
    "failure_saves_in_del": Extras(fails_with="the loss diverged"),
    "failure_saves_in_finally": Extras(fails_with="the loss diverged"),
    "failure_with_own_excepthook": Extras(fails_with="exitcode"),
    "main_in_folder": Extras("app"),
    "main_in_package": Extras("-m project --epochs 3"),
    "main_in_zip": Extras("app.zip", prepare=zip_app),
    "process_spawns_whole_group": Extras(ranks=1),
    "signal_term_with_early_stopper": Extras(fails_with="SIGTERM"),
    "signal_term_with_early_stopper_and_init": Extras(fails_with="SIGTERM"),
    "thread_in_first_collective": Extras(
        env={"LD_PRELOAD": "./pause.so"}, prepare=compile_pause_library
    ),
}


class Outcome(NamedTuple):
    succeeded: bool
    lines: list[str]
    changed_files: dict[str, bytes | None]  # A deleted file has the value None.


def files_in(folder):
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}


def run_case(name, launcher, folder):
    """Run a fresh copy of the case, and return its outcome and its standard error."""
    extras = EXTRAS.get(name, Extras())
    if (SCRIPTS / name).is_dir():
        shutil.copytree(SCRIPTS / name, folder, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        folder.mkdir()
        shutil.copy(SCRIPTS / f"{name}.py", folder / "train.py")
    if extras.prepare:
        extras.prepare(folder)
    env = {"OMP_NUM_THREADS": 1, **extras.env}
    if (folder / "site-packages").is_dir():
        env["PYTHONPATH"] = folder / "site-packages"

    before = files_in(folder)
    words = ["--nproc-per-node", extras.ranks, *extras.command.split()]
    result = run(*launcher, *words, env=env, cwd=folder)
    after = files_in(folder)
    changed = {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}
    return Outcome(result.status == 0, sorted(result.out.splitlines()), changed), result.err


def assert_case_did_its_work(name, outcome, errors):
    fails_with = EXTRAS.get(name, Extras()).fails_with
    assert outcome.succeeded == (not fails_with), f"torchrun ended the wrong way:\n{errors}"
    assert fails_with in errors, f"torchrun failed for another reason:\n{errors}"
    assert "Exception ignored" not in errors, f"a finaliser failed under torchrun:\n{errors}"
    assert outcome.lines or any(outcome.changed_files.values()), f"nothing to compare:\n{errors}"


@pytest.mark.parametrize("name", sorted({*NAMES, *EXTRAS}))
def test_script_behaves_as_under_torchrun(name, tmp_path):
    expected, errors = run_case(name, TORCHRUN, tmp_path / "torchrun")
    assert_case_did_its_work(name, expected, errors)
    actual, errors = run_case(name, DDPLAUNCH, tmp_path / "ddplaunch")
    assert actual == expected, errors
