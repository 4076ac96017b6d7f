"""Every block of docs/recipes.md runs as it is written there, with the real tools."""

import json
import pstats
import re
import shutil
import socket
import subprocess
import sys
import venv
from collections import Counter
from pathlib import Path

import psutil
import pytest
from support.cluster import Job
from support.history import commit_all
from support.processes import (
    DEADLINE_S,
    ROOT,
    Running,
    clean_env,
    ddplaunch,
    run,
    succeeded,
    wait_until,
    write,
)

pytestmark = pytest.mark.local

PAGE = (ROOT / "docs/recipes.md").read_text()
# A block that is added to the page fails here, until it has a name and a test.
(
    HYDRA,
    HYDRA_SWEEP,
    CONDA_JOB_FILE,
    CONDA_SBATCH,
    UV_JOB_FILE,
    UV_SBATCH,
    TRACKED_SCRIPT,
    TRACKED_SBATCH,
    BREAKPOINT,
    ON_RANK,
    DEBUGPY,
    CPROFILE,
    TORCH_PROFILER,
) = re.findall(r"(?ms)^```\w+\n(.*?)^```$", PAGE)


def need(tool):
    if not shutil.which(tool, path=clean_env()["PATH"]):
        pytest.skip(f"{tool} is not installed")


def type_in(cluster, command, **env):
    """On the login node, for a user with no settings of their own."""
    home = Path.cwd() / "home"
    env = {"HOME": home, "XDG_CONFIG_HOME": home, "XDG_CACHE_HOME": home, **env}
    return succeeded(cluster.start("head", "bash", "-ec", command, env=env).wait())


def submit(cluster, command, **env):
    """The job waits until it is given to `finish`."""
    for submitting in ("sbatch --submit", "sbatch job.sh"):
        command = command.replace(submitting, submitting.replace(" ", " --hold "))
    result = type_in(cluster, command, **env)
    assert "warning" not in result.err
    job_id = re.search(r"Submitted batch job (\d+)", result.out + result.err)[1]
    return Job(cluster, job_id, f"train-{job_id}.out")


def finish(job):
    job.cluster.slurm("scontrol", "release", job.id)
    return succeeded(job.finish()).out


HYDRA_SCRIPT = """
    import logging, os
    import ddplaunch, hydra

    @hydra.main(config_path="conf", config_name="config", version_base=None)
    def main(config):
        ctx, requeues = ddplaunch.init(), os.environ.get("SLURM_RESTART_COUNT", "0")
        logging.info("rank %d, lr %s, requeues %s", ctx.rank, config.lr, requeues)
        if "SLURM_JOB_ID" in os.environ and requeues == "0":
            ctx.requeue()

    main()
"""


def write_hydra_project():
    write("conf/config.yaml", "lr: 0.5")
    write("train.py", HYDRA_SCRIPT)


def hydra_logs():
    return {
        str(path): sorted(re.findall(r" - (rank .*)", path.read_text()))
        for path in Path().rglob("*.log")
    }


@pytest.mark.full
def test_hydra_takes_overrides_and_gives_all_ranks_one_folder():
    write_hydra_project()
    succeeded(run("bash", "-ec", HYDRA, env={"DDPLAUNCH_LOG_DIR": "logs"}))
    run_id = json.loads(Path("logs/report.json").read_text())["run_id"]
    shutil.rmtree("logs")
    assert hydra_logs() == {
        f"runs/{run_id}/rank{rank}.log": [f"rank {rank}, lr 0.01, requeues 0"] for rank in (0, 1)
    }


@pytest.mark.full
def test_hydra_sweep_keeps_each_tasks_folder_across_a_requeue(cluster):
    write_hydra_project()
    job = submit(cluster, HYDRA_SWEEP)
    finish(job)
    assert hydra_logs() == {
        f"runs/{job.id}/{lr}/train.log": [
            f"rank {rank}, lr {lr}, requeues {requeues}" for rank in (0, 1) for requeues in (0, 1)
        ]
        for lr in (0.1, 0.01)
    }


PROJECT = """
    [project]
    name = "lab"
    version = "1"
    requires-python = ">=3.10"
    [build-system]
    requires = ["uv_build"]  # uv has this one built in, so it downloads nothing
    build-backend = "uv_build"
"""
SAYS_WHERE = """
    import os, sys, torch, lab
    count = torch.ones(1)
    torch.distributed.all_reduce(count)
    print("seen:", int(count), sys.prefix, lab.CODE, os.environ.get("CONDA_DEFAULT_ENV"))
"""


def write_project():
    write("pyproject.toml", PROJECT)
    write(".gitignore", "home/\n")
    write("src/lab/__init__.py", "CODE = 'submitted'")
    write("train.py", SAYS_WHERE)
    commit_all()


def lend_packages(environment, *folders):
    """Stands for installing torch and ddplaunch there, which would take a download."""
    (packages,) = environment.glob("lib/python*/site-packages")
    lent = [ROOT, *folders, *(path for path in sys.path if path.endswith("-packages"))]
    (packages / "lent.pth").write_text("\n".join(map(str, lent)))
    _, body = Path(sys.executable).with_name("ddplaunch").read_text().split("\n", 1)
    write(environment / "bin/ddplaunch", f"#!{environment}/bin/python\n{body}").chmod(0o755)


def what_ranks_see(cluster, recipe, **env):
    """Submit a job file or a command, and edit the code while the job waits."""
    if recipe.startswith("#!"):
        write("job.sh", recipe)
        recipe = "sbatch job.sh"
    job = submit(cluster, recipe, SBATCH_OUTPUT="train-%j.out", CONDA_DEFAULT_ENV=None, **env)
    write("src/lab/__init__.py", "CODE = 'edited'")
    log = finish(job)
    assert "warning" not in log
    return re.findall(r"seen: (.*)", log)


@pytest.mark.full
@pytest.mark.parametrize("tool", ["conda", "micromamba"])
@pytest.mark.parametrize(
    ("recipe", "code"),
    [(CONDA_JOB_FILE, "edited"), (CONDA_SBATCH, "submitted")],
    ids=["job file", "snapshot"],
)
def test_ranks_run_in_the_conda_environment(cluster, tool, recipe, code):
    need(tool)
    write_project()
    lab = Path("home/conda/envs/lab").absolute()
    env = {"MAMBA_ROOT_PREFIX": lab.parents[1], "CONDA_ENVS_PATH": lab.parent}
    type_in(cluster, f"{tool} create --yes --offline --name lab", **env)
    venv.create(lab, symlinks=True)  # the environment is empty, and its Python would be a download
    lend_packages(lab, Path("src").absolute())
    if tool == "micromamba":
        (hook,) = re.findall(r"`(micromamba [^`]*)`", PAGE)
        recipe = recipe.replace("conda shell.bash hook", hook).replace("conda ", "micromamba ")
    assert what_ranks_see(cluster, recipe, **env) == [f"2 {lab} {code} lab"] * 2


@pytest.mark.full
@pytest.mark.parametrize(
    ("recipe", "code"),
    [pytest.param(UV_JOB_FILE, "edited", marks=pytest.mark.full), (UV_SBATCH, "submitted")],
    ids=["job file", "snapshot"],
)
def test_ranks_run_in_uvs_environment(cluster, recipe, code):
    need("uv")
    write_project()
    env = {"UV_OFFLINE": 1, "UV_PYTHON": sys.executable, "VIRTUAL_ENV": None}
    type_in(cluster, "uv sync", **env)
    lend_packages(environment := Path(".venv").absolute())
    assert what_ranks_see(cluster, recipe, **env) == [f"2 {environment} {code} None"] * 2


MISHAPS = """
    life = os.environ.get("SLURM_RESTART_COUNT", "0") + str(ctx.restart_count)
    loss = int(life)
    if ctx.is_main and step == first:
        print("from step", step, "as", os.environ["WANDB_RUN_ID"], os.environ["WANDB_RESUME"])
    if ctx.is_main and (life, step) == ("00", 15):
        writer.flush()
        second = int(time.time())
        while int(time.time()) == second:  # TensorBoard orders its files by the second
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
    if life == "01" and step >= 42:
        signal.raise_signal(signal.SIGUSR1)
        time.sleep(0.05 * (step - 42))  # ever slower, so that they stop before the last step
"""


@pytest.mark.full
def test_tracker_has_one_run_with_each_step_once_after_a_restart_and_a_requeue(cluster):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    script = TRACKED_SCRIPT.replace("  # your training step\n", MISHAPS)
    write("train.py", f"import signal, time\n{script}")
    job = submit(cluster, TRACKED_SBATCH)
    log = finish(job)

    (folder,) = Path("runs").iterdir()
    starts = re.findall(rf"from step (\d+) as {folder.name} allow", log)
    assert starts[:2] == ["0", "10"] and len(starts) == 3, log
    resumed = int(starts[2])
    assert resumed > 42
    points = events.EventAccumulator(str(folder)).Reload().Scalars("loss")
    lives = [0] * 10 + [1] * (resumed - 10) + [10] * (100 - resumed)
    assert [(point.step, point.value) for point in points] == list(enumerate(lives))


# What a debugger leaves in `answer` reaches every rank.
STOPS = """\
import torch
torch.distributed.init_process_group("gloo")
answer = 100 * torch.distributed.get_rank()
{}
total = torch.tensor(answer)
torch.distributed.all_reduce(total)
print("total", int(total))
torch.distributed.destroy_process_group()  # Otherwise torch can abort while Python exits.
"""


def continue_from_breakpoint(start, command):
    write("train.py", STOPS.format(BREAKPOINT))
    terminal = start("script", "-qec", command, "/dev/null", stdin=subprocess.PIPE)
    terminal.wait_for("(Pdb) ")
    terminal.process.stdin.write(b"answer += 7\ncontinue\n")
    terminal.process.stdin.flush()
    return re.findall(r"total (\d+)", succeeded(terminal.finish()).out)


def test_breakpoint_stops_one_rank_of_two():
    def start(*command, **how):
        return Running(command, **how)

    assert continue_from_breakpoint(start, "ddplaunch --nproc-per-node 2 train.py") == ["107"] * 2


@pytest.mark.full
def test_breakpoint_on_another_node_reads_the_terminal_of_salloc(cluster):
    def start(*command, **how):
        return cluster.start("head", *command, **how)

    assert continue_from_breakpoint(start, "salloc -N2 ddplaunch train.py") == ["107"] * 2


class Debugger:
    """An editor's side of the Debug Adapter Protocol."""

    def __init__(self, stream):
        self._stream, self._sent = stream, 0

    def send(self, command, **arguments):
        self._sent += 1
        request = {"seq": self._sent, "type": "request", "command": command, "arguments": arguments}
        body = json.dumps(request).encode()
        self._stream.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        self._stream.flush()

    def wait_for(self, name):
        """Return the body of the next event, or answer to a command, with that name."""
        while True:
            size = int(self._stream.readline().removeprefix(b"Content-Length:"))
            self._stream.readline()
            message = json.loads(self._stream.read(size))
            assert message.get("success", True), message
            if name in (message.get("event"), message.get("command")):
                return message.get("body")

    def ask(self, command, **arguments):
        self.send(command, **arguments)
        return self.wait_for(command)


@pytest.mark.full
def test_debugpy_attaches_to_one_rank_on_loopback():
    pytest.importorskip("debugpy")
    write("on-rank.sh", ON_RANK)
    script = write("train.py", STOPS.format(""))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = Running(["bash", "-ec", DEBUGPY.replace(":5678", f":{port}")])

    def listening():
        assert launch.process.poll() is None, launch.err
        sockets = psutil.net_connections("tcp")
        return [x.laddr.ip for x in sockets if x.status == "LISTEN" and x.laddr.port == port]

    assert wait_until(listening, "debugpy's port") == ["127.0.0.1"]
    with socket.create_connection(("127.0.0.1", port), DEADLINE_S) as connection:
        debugger = Debugger(connection.makefile("rwb"))
        debugger.ask("initialize", adapterID="debugpy")
        debugger.send("attach", justMyCode=True)
        debugger.wait_for("initialized")
        debugger.ask("setBreakpoints", source={"path": str(script)}, breakpoints=[{"line": 5}])
        debugger.send("configurationDone")
        thread = debugger.wait_for("stopped")["threadId"]
        frame = debugger.ask("stackTrace", threadId=thread)["stackFrames"][0]["id"]
        debugger.ask("evaluate", expression="answer += 7", frameId=frame, context="repl")
        debugger.send("continue", threadId=thread)
        launch.wait_for("total ", 2)
    assert re.findall(r"total (\d+)", succeeded(launch.finish()).out) == ["107"] * 2


@pytest.mark.full
def test_cprofile_records_one_rank():
    script = """
        import torch
        torch.distributed.init_process_group("gloo")
        def work_of_rank_0(): pass
        def work_of_rank_1(): pass
        [work_of_rank_0, work_of_rank_1][torch.distributed.get_rank()]()
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    """
    write("on-rank.sh", ON_RANK)
    write("train.py", script)
    succeeded(run("bash", "-ec", CPROFILE))
    called = pstats.Stats("rank1.prof").get_stats_profile().func_profiles
    assert [name for name in called if name.startswith("work_of")] == ["work_of_rank_1"]


@pytest.mark.full
def test_torch_profiler_records_one_ranks_operators_and_collectives():
    scene = """\
import torch
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
batch = torch.ones(1, 2)
"""
    succeeded(ddplaunch("--nproc-per-node=2", write("train.py", scene + TORCH_PROFILER)))
    trace = json.loads(Path("rank1.json").read_text())
    calls = Counter(event["name"] for event in trace["traceEvents"])
    assert trace["distributedInfo"]["rank"] == 1
    assert (calls["aten::linear"], calls["c10d::allreduce_"]) == (5, 5)
