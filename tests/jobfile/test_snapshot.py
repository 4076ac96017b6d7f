"""Snapshots. A job file is plain shell, so most of these run it with no Slurm."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from job_support import sbatch
from support.history import History, commit_all, git, program, state_files
from support.processes import run, succeeded, wait_until, write

pytestmark = pytest.mark.local

LIGHT = ["--snapshot", "--quiet", "--start=spawn", "--init=never"]  # torch is not the point


def snapshots(folder="."):
    return sorted(Path(folder).glob(".ddplaunch/snapshots/*"), key=os.path.getmtime)


def edit_everything():
    for path in Path().rglob("*.*"):
        if path.is_file() and not re.search(r"(^|/)\.(git|ddplaunch)", str(path)):
            path.write_text(path.read_text().replace("before", "edited"))


def frozen(*arguments, job="../job", **how):
    """Write a job file with a snapshot, and return what was said."""
    return succeeded(sbatch(*LIGHT, f"-o{job}", "--force", *arguments, **how)).err


def test_job_finds_the_old_code_by_every_way_and_data_and_results_where_they_are():
    script = """
        import os, pathlib, pickle, runpy, subprocess, sys, traceback
        sys.path += [".", os.path.abspath("vendor")]
        import beside, top, on_path, in_submodule, gone, space.inner, linked, moved.part, env.a
        here = pathlib.Path(__file__).resolve().parent
        modules = beside, top, on_path, in_submodule, gone, space.inner, linked, moved.part, env.a
        print("before", *(module.X for module in modules), runpy.run_path("top.py")["X"])
        print((here / "conf.yaml").read_text(), open(sys.argv[1]).read(), open("base.json").read())
        print(os.path.isfile("deleted.toml") and open("deleted.toml").read(), sys.own_site)
        print(traceback.format_stack()[-1].count("before"), open("base.json").name)
        subprocess.run([sys.executable, "-u", "tools/evaluate.py", "-x"])
        print((here.parent / "data/a.txt").read_text(), (here / "annexed.txt").read_text())
        (here / "new").mkdir()
        (pathlib.Path(beside.__file__).parent / "new/b").write_text("")
        assert pickle.loads(pickle.dumps(open)) is open
    """
    write("other/in_submodule.py", "X = 'before'")
    commit_all("other")
    os.chdir(write("my project/tools/train.py", script).parents[1])
    for name in "tools/beside top lib/on_path gone space/inner moved/part env/a".split():
        write(f"{name}.py", "X = 'before'")
    os.symlink(Path("top.py").absolute(), "linked.py")
    for name in "tools/conf.yaml base.json deleted.toml data/a.txt was_folder/c.txt".split():
        write(name, "before")
    for name in ("venv/pyvenv.cfg", "env/pyvenv.cfg", "moved/__init__.py"):
        write(name, "")
    write(".gitignore", "data\n")
    git("init")
    write(".git/annex/key", "annexed")
    os.symlink("../.git/annex/key", "tools/annexed.txt")
    git("submodule", "add", "../other", "vendor")
    git("add", "tools", "env", "was_folder")
    shutil.move("was_folder", "../now_elsewhere")
    os.symlink("../now_elsewhere", "was_folder")
    evaluate = (
        "import sys, beside; print('before', beside.X, sys.argv, __file__.count('snapshots'))"
    )
    write("tools/evaluate.py", evaluate)
    site = write("../site/sitecustomize.py", "import sys; sys.own_site = 'kept'").parent

    setup = f'--setup=export PYTHONPATH="$PWD/lib:{site}"'
    assert not frozen(setup, "--placeholders", "tools/train.py", "{code}/tools/conf.yaml")
    edit_everything()
    subprocess.run(["python3", "-m", "compileall", "-q", "."], check=True)
    subprocess.run(["rm", "-r", "gone.py", "deleted.toml", "moved"], check=True)
    result = succeeded(run("bash", "../job"))
    assert result.out.splitlines() == [
        " ".join(["before"] * 11),
        "before before before",
        "before kept",
        "1 base.json",
        "before before ['tools/evaluate.py', '-x'] 0",
        "edited annexed",
    ]
    assert Path("tools/new/b").exists() and "base.json has changed, and is read as" in result.err
    (snapshot,) = snapshots()
    assert (snapshot / "code/venv").is_symlink() and snapshot.stat().st_mode & 0o077 == 0
    assert ".ddplaunch" not in git("status", "--porcelain")


def test_file_that_a_job_writes_is_never_redirected_for_it_or_for_a_later_job():
    names = [f"{name}.yaml" for name in ("opened", "renamed", "by_child", "by_setup", "only_read")]
    writes = """
        import os, pathlib, subprocess
        pathlib.Path("opened.yaml").write_text("job's")
        pathlib.Path("draft").write_text("job's")
        os.replace("draft", "renamed.yaml")
        subprocess.run("cat only_read.yaml >/dev/null; cp opened.yaml by_child.yaml", shell=True)
        import reads
    """
    os.chdir(write("project/writes.py", writes).parent)
    write("reads.py", f"print(*(open(name).read() for name in {names[:3] + names[4:]}))")
    for name in names:
        write(name, "before")
    commit_all()
    frozen(
        "--setup=echo -n setup > by_setup.yaml; python -c 'print(open(\"by_setup.yaml\").read())'",
        "writes.py",
    )
    frozen("reads.py", job="../later")
    edit_everything()
    assert succeeded(run("bash", "../job")).out == "setup\njob's job's job's before\n"
    assert succeeded(run("bash", "../later")).out == "job's job's job's before\n"


FINDER_FIRST = """
    import importlib.util, sys
    class Finder:
        def find_spec(name, path=None, target=None):
            if name == "built":
                return importlib.util.spec_from_file_location(name, "pkg/train.py")
    sys.meta_path.insert(0, Finder)
    import built
    built.main()
"""


@pytest.mark.parametrize(
    "entry",
    [
        "-m pkg.train",
        "pkg/train.py:main",
        "--no-python bash run.sh",
        "--chdir=../work -m pkg.train",
        "editable.py",
        "scratch/ignored.py",
    ],
)
def test_every_kind_of_entry_runs_the_old_code(entry):
    text = "def main(): print('before')\nif __name__ == '__main__': main()"
    os.chdir(write("project/pkg/train.py", text).parents[1])
    write("run.sh", "export PYTHONPATH=$PWD; test before = $(python pkg/train.py) && echo before")
    write("editable.py", FINDER_FIRST)
    write("scratch/ignored.py", text)
    write(".gitignore", "scratch")
    commit_all()
    os.mkdir("../work")
    folder = "../work" if "chdir" in entry else "."
    env = {"PYTHONPATH": Path.cwd()} if "chdir" in entry else {}
    frozen(*entry.split(), env=env)
    edit_everything()
    assert succeeded(run("bash", "../job", cwd=folder, env=env)).out == "before\n"
    shutil.rmtree(*snapshots(folder))
    gone = run("bash", "../job", cwd=folder, env=env)
    assert (gone.status, gone.out) == (1, "") and "is gone" in gone.err


def test_nothing_is_refused_and_what_is_left_out_is_named():
    os.chdir(write("project/train.py", "print(open('conf/a.yaml').read(), 'before')").parent)
    env = {"GIT_CEILING_DIRECTORIES": Path.cwd().parent}
    template = write("../mine.j2", "#!/bin/bash\nexec {{ command }}")
    write("conf/a.yaml", "before")
    assert "no git repository" in frozen("--template", template, "train.py", job="../a", env=env)
    os.truncate(write("ckpt/large.pt", ""), 101 << 20)
    git("init")
    assert "Left out: ckpt/large.pt. " in frozen("train.py", job="../b")
    edit_everything()
    assert [run("bash", job).out for job in ("../a", "../b")] == ["before before\n"] * 2
    shutil.rmtree(".ddplaunch")
    write(".ddplaunch", "")
    assert "cannot take a snapshot" in frozen("train.py")
    assert run("bash", "../job").out == "edited edited\n"


def test_snapshots_share_files_and_go_with_their_records_but_leave_what_is_not_ours(cluster):
    history = History(cluster)
    write("same.py", "")
    write("edited.py", "1")
    commit_all()
    for refused in (["--check", "--snapshot"], ["--submit", "--partition=nope"]):
        history.run("sbatch", *refused, "--no-python", "true")
    assert snapshots() == []
    history.submit("--hold", "--no-python", "true")
    write("edited.py", "2")
    for _ in range(2):
        history.wait(history.submit("--no-python", "true"))
    held, plain, used = snapshots()
    assert [(held / "code" / name).stat().st_nlink for name in ("same.py", "edited.py")] == [3, 1]
    result = write(used / "code/out/result", "")
    shutil.rmtree(state_files()[0])
    history.submit("--hold", "--no-python", "true")
    assert (held.exists(), plain.exists()) == (True, False)
    assert [path.absolute() for path in used.rglob("*") if not path.is_dir()] == [result]


@pytest.mark.full
def test_file_by_hand_runs_its_snapshot_across_a_requeue_and_plain_sbatch_warns(cluster):
    history = History(cluster)
    script = """
        import os, subprocess, sys, time
        start = os.environ.get("SLURM_RESTART_COUNT")
        print("before", start, *sys.argv[1:])
        time.sleep(3 if start else 600)
        subprocess.run("ddplaunch sbatch --submit -J inner --no-python printenv".split())
    """
    write("train.py", script)
    program(
        "job.sbatch",
        '#SBATCH --open-mode=append -t 5\nexport PYTHONPATH=x\nddplaunch train.py "$@"',
    )
    commit = commit_all()
    ours = history.submit("-t", "6", "job.sbatch", "a $b")
    plain = cluster.slurm("sbatch", "--parsable", "job.sbatch").strip()
    wait_until(lambda: [task["commit"] for task in history.tasks()] == [commit] * 2, "the commits")
    wait_until(
        lambda: all("before" in history.run("logs", job).out for job in (ours, plain)), "both"
    )
    edit_everything()
    cluster.slurm("scontrol", "requeue", f"{ours},{plain}")
    frozen_log, plain_log = (history.out("logs", "-f", job) for job in (ours, plain))
    assert ("before 1 a $b" in frozen_log, "warning" in frozen_log) == (True, False), frozen_log
    assert "edited 1" in plain_log and re.search(
        "since this job first started.*train.py", plain_log
    )
    assert (history.field(ours, "TimeLimit"), history.field(ours, "JobName")) == (
        "00:06:00",
        "job.sbatch",
    )
    inner = history.out("logs", "-f", re.search(r"Submitted batch job (\d+)", frozen_log)[1])
    assert history.tasks(ours)[0]["snapshot"] not in inner
    shutil.rmtree(".ddplaunch")
    assert "is gone" in history.run("resubmit", ours).err
