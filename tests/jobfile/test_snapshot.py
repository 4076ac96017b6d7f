"""--snapshot. A job file is plain shell, so most of these run it with no Slurm."""

import os
import re
import shutil
from pathlib import Path

import pytest
from job_support import printed, sbatch
from support.history import History, commit_all, git, program
from support.processes import run, succeeded, write

pytestmark = pytest.mark.local

LIGHT = ["--snapshot", "--quiet", "--start=spawn", "--init=never"]  # torch is not the point


def snapshots(folder="."):
    return list(Path(folder).glob(".ddplaunch/snapshots/*"))


def edit_everything():
    for path in Path().rglob("*.*"):
        if path.is_file() and not re.search(r"(^|/)\.(git|ddplaunch)", str(path)):
            path.write_text(path.read_text().replace("before", "after"))


def test_job_finds_the_old_code_by_every_way_and_data_and_results_where_they_are():
    script = """
        import os, pathlib, subprocess, sys
        sys.path += [".", os.path.abspath("vendor")]
        import beside, top, on_path, in_submodule, gone, space.inner, linked
        here = pathlib.Path(__file__).parent
        modules = beside, top, on_path, in_submodule, gone, space.inner, linked
        print("before", *(module.X for module in modules))
        print((here / "conf.yaml").read_text(), open(sys.argv[1]).read(), sys.own_site)
        subprocess.run([sys.executable, "-u", "tools/evaluate.py", "-x"])
        print((here.parent / "data/a.txt").read_text())
        (here.parent / "results/b").write_text("")
        open("c", "w").close()
    """
    write("other/in_submodule.py", "X = 'before'")
    commit_all("other")
    os.chdir(write("my project/tools/train.py", script).parents[1])
    for name in ("tools/beside", "top", "lib/on_path", "gone", "space/inner"):
        write(f"{name}.py", "X = 'before'")
    os.symlink(Path("top.py").absolute(), "linked.py")
    write("tools/conf.yaml", "before")
    write("data/a.txt", "before")
    write("results/.gitkeep", "")
    write("venv/pyvenv.cfg", "")
    write(".gitignore", "data\n")
    git("init")
    git("submodule", "add", "../other", "vendor")
    git("add", "tools", "results")
    write("tools/evaluate.py", "import sys, beside; print('before', beside.X, sys.argv[1:])")
    site = write("../site/sitecustomize.py", "import sys; sys.own_site = 'kept'").parent

    setup = f'--setup=export PYTHONPATH="$PWD/lib:{site}"'
    printed(*LIGHT, setup, "--placeholders", "-o../job", "tools/train.py", "{code}/tools/conf.yaml")
    edit_everything()
    Path("gone.py").unlink()
    assert succeeded(run("bash", "../job")).out.splitlines() == [
        " ".join(["before"] * 8),
        "before before kept",
        "before before ['-x']",
        "after",
    ]
    assert Path("results/b").exists() and Path("c").exists()
    (snapshot,) = snapshots()
    assert (snapshot / "code/venv").is_symlink() and snapshot.stat().st_mode & 0o077 == 0
    assert ".ddplaunch" not in git("status", "--porcelain")


@pytest.mark.full
@pytest.mark.parametrize(
    "entry",
    [
        "-m pkg.train",
        "pkg/train.py:main",
        "--no-python bash run.sh",
        "--chdir=../work -m pkg.train",
    ],
)
def test_every_kind_of_entry_runs_the_old_code(entry):
    text = "def main(): print('before')\nif __name__ == '__main__': main()"
    os.chdir(write("project/pkg/train.py", text).parents[1])
    write("run.sh", "test before = $(python pkg/train.py) && echo before")
    commit_all()
    os.mkdir("../work")
    folder = "../work" if "chdir" in entry else "."
    env = {"PYTHONPATH": Path.cwd()} if "chdir" in entry else {}
    printed(*LIGHT, "-o../job", *entry.split(), env=env)
    edit_everything()
    assert succeeded(run("bash", "../job", cwd=folder, env=env)).out == "before\n"
    shutil.rmtree(*snapshots(folder))
    gone = run("bash", "../job", cwd=folder, env=env)
    assert (gone.status, gone.out) == (1, "") and "is gone" in gone.err


def test_what_cannot_be_frozen_is_refused_or_named_and_leaves_no_snapshot():
    def refusal(*arguments):
        result = sbatch(*arguments, env={"GIT_CEILING_DIRECTORIES": Path.cwd().parent})
        assert (result.status, result.out, snapshots()) == (2, "", [])
        return result.err

    write("train.py", "")
    assert "git init" in refusal("--snapshot", "train.py")
    git("init")
    write(".gitignore", "scratch")
    assert "git ignores" in refusal("--snapshot", write("scratch/try.py", ""))
    template = write("mine.j2", "#!/bin/bash\nexec {{ command }}")
    assert "leaves out `exports`" in refusal("--snapshot", "--template", template, "train.py")
    for name, megabytes in {"small.bin": 2, "ckpt/large.pt": 99}.items():
        os.truncate(write(name, ""), megabytes << 20)
    too_large = refusal("--snapshot", "train.py")
    assert "limit of 100 MB. The largest files are ckpt/large.pt (99 MB), small.bin" in too_large
    Path("ckpt/large.pt").unlink()
    assert "limit of 1 MB" in refusal("--config", write("job.yaml", "snapshot: 1M"), "train.py")
    result = succeeded(sbatch("--snapshot", "train.py", "--config=job.yaml"))
    assert (
        "reads job.yaml from the working folder" in result.err and "{code}/job.yaml" in result.err
    )


@pytest.mark.full
def test_requeue_runs_the_snapshot_and_a_job_that_it_submits_does_not(cluster):
    history = History(cluster)
    shell = """
        echo "before ${SLURM_RESTART_COUNT:-0}"
        [[ $SLURM_RESTART_COUNT ]] || { scontrol requeue "$SLURM_JOB_ID"; sleep 600; }
        echo > "$(dirname "$0")/result"
        ddplaunch sbatch --submit -J inner --no-python sh -c 'echo "[$PYTHONPATH]"'"""
    program("task.sh", shell)
    commit_all()
    for refused in (["--check"], ["--submit", "--partition=nope"]):
        history.run("sbatch", "--snapshot", *refused, "--no-python", "./task.sh")
    assert snapshots() == []
    job = history.submit("--snapshot", "--hold", "--no-python", "./task.sh")
    edit_everything()
    history.release(job)
    log = history.out("logs", job)
    assert re.findall(r"(?m)^(?:before|after) \d", log) == ["before 0", "before 1"]
    assert "warning: the script wrote result beside its code" in log
    assert history.out("logs", "-f", "inner").endswith("\n[]\n")
    shutil.rmtree(*snapshots())
    assert "is gone" in history.run("resubmit", job).err
