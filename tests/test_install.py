"""The package as users install it, run from outside the checkout."""

import json
import re
import shutil
import sys
import venv
from pathlib import Path

import pytest
from support.cluster import Job
from support.history import History, commit_all
from support.processes import EXAMPLES, ROOT, run, write

pytestmark = pytest.mark.local

OFFLINE = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir", "--quiet"]


def succeed(*command, **how):
    result = run(*command, **how)
    assert result.status == 0, result.out + result.err
    return result.out


def install(source, folder):
    """Install into a new environment that borrows this one's dependencies; return its bin/."""
    venv.create(folder, symlinks=True)
    # Python reads no .pth file in a borrowed folder, so an editable ddplaunch there stays unseen.
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(
        "\n".join(p for p in sys.path if p.endswith("-packages"))
    )
    succeed(folder / "bin/python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", source)
    return folder / "bin"


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    succeed(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", folder, ROOT)
    (wheel,) = folder.glob("*.whl")
    return install(wheel, folder / "venv")


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    """The last commit, so this also notices a file that was never added."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return install(f"git+{ROOT.as_uri()}", tmp_path_factory.mktemp("git"))


@pytest.mark.full
@pytest.mark.parametrize("source", ["from_wheel", "from_git"])
def test_installed_copy_runs_a_script_and_writes_a_job_file(source, request, tmp_path):
    programs = request.getfixturevalue(source)
    env = {"XDG_CONFIG_HOME": tmp_path}
    Path("where.py").write_text("import ddplaunch\nprint(ddplaunch.__file__)")
    where = succeed(programs / "ddplaunch", "where.py", env=env)
    assert Path(where.strip()).is_relative_to(programs.parent)
    text = succeed(programs / "ddplaunch", "sbatch", "--gpus-per-node", "4", "where.py", env=env)
    assert "# One node with several GPUs" in text and f"\nexec {programs}/python" in text


def on_login_node(cluster, programs, *command):
    path = f"{programs}:{cluster.env['PATH']}"
    env = {"XDG_CONFIG_HOME": Path.cwd(), "PATH": path, "DDPLAUNCH_DEVICE": "cpu"}
    result = cluster.start("head", *command, env=env).wait()
    assert result.status == 0, result.out + result.err
    return result.out + result.err


@pytest.mark.full
def test_guide_runs_as_it_is_written(cluster, from_wheel):
    def steady(text):
        text = re.sub(r" on (?!\d)\S+|-?\d[\d.]*|\b[A-Z][a-z][a-z](?= \d)", "#", text)
        return {" ".join(line.split()) for line in text.splitlines()} - {"```", ""}

    def real_id(shown):
        return ids[shown[0]]

    shutil.copy(EXAMPLES / "guide/train.py", ".")
    history, ids = History(cluster), {}
    guide = (ROOT / "docs/guide.md").read_text()
    for command, shown in re.findall(r"(?ms)^\$ (.*?)\n(.*?)(?=^\$ |^```)", guide):
        command = re.sub(r"\b81\d(?!\d)", real_id, command)
        if command.startswith("ddplaunch status"):
            history.wait(ids["813"])
        elif command.startswith("scancel"):
            Job(cluster, ids["815"], f"train-{ids['815']}.out").wait_for("2 ranks on 1 node")
        printed = on_login_node(cluster, from_wheel, "sh", "-c", command)
        assert steady(shown) <= steady(printed), printed
        submitted = (re.findall(r"Submitted batch job (\d+)", text) for text in (shown, printed))
        ids |= dict(zip(*submitted, strict=True))
    assert len(ids) == 4


@pytest.mark.full
def test_python_jobs_packs_and_hydra_work_from_the_wheel(cluster, from_wheel):
    shutil.copy(EXAMPLES / "guide/train.py", ".")
    page = (ROOT / "docs/python-jobs.md").read_text()
    (example,) = re.findall(r"(?ms)^```python\n(.*?)^```$", page)
    assert on_login_node(cluster, from_wheel, "python", write("driver.py", example)) == "[48]\n"
    app = """
        import hydra, os
        @hydra.main(version_base=None)
        def main(config):
            print("seen", config.lr, os.environ["WORLD_SIZE"])
        main()
    """
    words = "-m hydra/launcher=ddplaunch hydra.launcher.gpus_per_node=4 hydra.launcher.pack=2"
    on_login_node(cluster, from_wheel, "python", write("app.py", app), *words.split(), "+lr=1,2")
    log = History(cluster).out("logs", "app")
    assert sorted(re.findall(".*seen.*", log)) == ["[0] seen 1 2"] * 2 + ["[1] seen 2 2"] * 2


TRAIN = """
    import argparse, pathlib
    from lab import model

    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    parser.add_argument("--output_dir", type=pathlib.Path)
    args = parser.parse_args()
    print("training", model.NAME, "with the script as submitted")
    if args.lr > 0.5 and not pathlib.Path("data/mended").exists():
        raise ValueError("shard 7 is empty")
    args.output_dir.mkdir(parents=True)
    (args.output_dir / "result").write_text(model.NAME)
"""
# An editable install leads to the code by a finder in the first case, and by sys.path in the other.
LAYOUTS = {"library": "{lab = 'library'}", "src/lab": "{'' = 'src'}"}
PROJECT = """
[project]
name = "lab"
version = "1"
[tool.setuptools]
packages = ["lab"]
package-dir = """


@pytest.mark.full
@pytest.mark.parametrize(
    ("source", "package"), [("from_wheel", "library"), ("from_git", "src/lab")]
)
def test_a_week_of_experiments(cluster, source, package, request):
    programs = request.getfixturevalue(source)
    write("pyproject.toml", PROJECT + LAYOUTS[package])
    write(".gitignore", "data/\nruns/\n*.egg-info\n")
    write(f"{package}/__init__.py", "")
    model, script = write(f"{package}/model.py", "NAME = 'committed'"), write("train.py", TRAIN)
    commit = commit_all()
    succeed(programs / "python", "-m", "pip", "install", *OFFLINE, "--editable", ".")
    model.write_text("NAME = 'submitted'")
    week = History(cluster, programs / "ddplaunch")

    flags = ["--placeholders", "--sweep=lr=0.1,0.9", "--hold"]
    job = week.submit(*flags, "train.py", "--output_dir", "runs/{job}/{lr}")
    model.write_text("NAME = 'edited later'")
    script.write_text("raise SystemExit('edited later')")
    assert [task["state"] for task in week.tasks()] == ["pending", "pending"]
    week.release(job)

    heading, good, bad = week.out("status").splitlines()
    assert heading.split()[:5] == ["JOB", "NAME", "SUBMITTED", "VALUES", "STATE"]
    assert re.fullmatch(rf"{job}_0 +train .* lr=0.1 +completed +0:0\d:\d\d +0 +0", good)
    assert re.fullmatch(rf"{job}_1 .* lr=0.9 +failed .* raised ValueError: shard 7 is empty", bad)
    log = week.out("logs", f"{job}_1")
    assert log == Path(f"train-{job}_1.out").read_text() and "warning" not in log
    assert "training submitted with the script as submitted" in log

    write("data/mended", "")
    again = json.loads(week.out("resubmit", job, "--failed", "--json"))["job_id"]
    week.release(again)
    results = {str(path.parent): path.read_text() for path in Path("runs").glob("*/*/result")}
    assert results == {f"runs/{job}/0.1": "submitted", f"runs/{again}/0.9": "submitted"}
    assert [(t["id"], t["state"], t["resubmitted_as"], t["commit"]) for t in week.tasks()] == [
        (f"{job}_0", "completed", None, commit),
        (f"{job}_1", "failed", f"{again}_1", commit),
        (f"{again}_1", "completed", None, commit),
    ]
