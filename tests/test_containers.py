"""--run-in, with real runtimes. The image is this machine's files, less Slurm's commands."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from support.cluster import NODES, shell
from support.history import runs
from support.meetings import errors
from support.processes import ROOT, Running, ddplaunch, run, succeeded, write
from support.reports import verdict_of

pytestmark = pytest.mark.local

APPTAINER = Path("/var/tmp/ddplaunch-apptainer/bin")  # filled by scripts/install-slurm
WAITS = ["--no-python", "sh", "-c", "echo up; sleep 300"]


@pytest.fixture(params=["apptainer", "bwrap"])
def run_in(request, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{APPTAINER}")
    if not (runtime := shutil.which(request.param)) or os.geteuid():
        pytest.skip(f"needs root, and {request.param}: run scripts/install-slurm")
    image = tmp_path_factory.mktemp("image")
    (image / "inside").touch()
    hidden = [path for name in ("srun", "scontrol") if (path := shutil.which(name))]
    if request.param == "bwrap":
        binds = [word for path in hidden for word in ("--bind", image / "inside", path)]
        return shell(runtime, "--dev-bind", "/", "/", "--unshare-pid", "--proc", "/proc", *binds)
    for name in ("bin", "lib", "lib64", "sbin"):
        (image / name).symlink_to(f"usr/{name}")
    shown = {"/usr", "/etc", sys.base_prefix, sys.prefix, str(ROOT), str(tmp_path)}
    shown |= {path for path in sys.path if path.endswith("-packages")}
    binds = ",".join([*sorted(shown), *(f"{image}/inside:{path}" for path in hidden)])
    return shell(runtime, "--silent", "exec", "--userns", "--bind", binds, image)


@pytest.mark.full
def test_warning_signal_requeue_and_report_cross_the_container(cluster, run_in):
    script = """
        import os, shutil, sys, time, ddplaunch
        ctx = ddplaunch.init()
        print("scontrol", shutil.which("scontrol"), sys.argv[1:])
        if "SLURM_RESTART_COUNT" in os.environ:
            assert ctx.rank == 0, "bad shard"
            sys.exit()
        while not ctx.should_stop():
            time.sleep(0.05)
        ctx.requeue()
    """
    command = shell("ddplaunch", "--run-in", run_in, write("t.py", script), "a b", ":", "$x")
    job = cluster.submit("-N2 --requeue", f"exec {command}", ".")
    job.wait_for("scontrol None ['a b', ':', '$x']", 2)
    cluster.slurm("scancel", "--signal=USR1", job.id)
    result = job.finish()
    assert (result.status, job.field("Restarts")) == (1, "1"), result.out
    verdicts = [f"rank 1 on {node} raised AssertionError: bad shard" for node in NODES]
    assert verdict_of(result.out) in verdicts


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_on_one_machine_the_ranks_end_with_the_outer_process(run_in, number):
    launch = Running(["ddplaunch", "--run-in", run_in, "--nproc-per-node=2", *WAITS])
    launch.wait_for("up\n", 2)
    launch.process.send_signal(number)
    result = launch.finish()
    assert number == signal.SIGKILL or (result.status, "by SIGINT" in result.err) == (130, True)


@pytest.mark.full
@pytest.mark.parametrize("nodes", [0, 2], ids=["workstation", "slurm"])
def test_packed_sweep_runs_in_the_container_and_is_recorded_once(request, run_in, nodes):
    script = """
        import shutil, sys
        print("scontrol", shutil.which("scontrol"))
        assert sys.argv[-1] != "1", "bad value"
    """
    launch = shell("ddplaunch", "--run-in", run_in, "--pack=1", "--sweep-file=/dev/stdin")
    tasks = shell("printf", r'{"n": %d}\n', 0, 1, 2)
    line = f"{tasks} | {launch} {write('t.py', script)}"
    if nodes:
        result = request.getfixturevalue("cluster").submit(f"-N{nodes}", line, ".").finish()
    else:
        result = run("sh", "-c", line)
    assert verdict_of(result.out + result.err).startswith("1 of 3 tasks (1); ")
    tasks = runs()
    assert [each["state"] for each in tasks] == ["completed", "failed", "completed"]
    assert "scontrol None" in ddplaunch("logs", tasks[2]["id"]).out


def test_ddplaunch_of_the_image_comes_first():
    write("bin/ddplaunch", '#!/bin/sh\necho "the image has $*"').chmod(0o755)
    run_in = f"env PATH={Path('bin').absolute()}:/bin"
    assert "only/there.py" in succeeded(ddplaunch("--run-in", run_in, "only/there.py")).out


@pytest.mark.parametrize(
    ("run_in", "cause"), [("env -i", "empty environment"), ("no-such exec", "'no-such', which is")]
)
def test_command_that_cannot_work_is_named(run_in, cause):
    assert cause in errors(ddplaunch("--run-in", run_in, *WAITS))[0]
