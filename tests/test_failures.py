"""A failed job names the rank, the host and the cause, last in its log, and leaves nothing."""

import contextlib
import json
import os
import re
import signal
import uuid
from pathlib import Path

import psutil
import pytest
from support.cluster import shell
from support.processes import SCRIPTS, Running, ddplaunch, succeeded, wait_until, write
from support.reports import HOST, report_of, verdict_of

pytestmark = pytest.mark.local

FAULT = SCRIPTS / "fault.py"


def line_of(text):
    lines = FAULT.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


def place_of(log, rank):
    pid, host = re.search(rf"rank {rank} has pid (\d+) on (\S+)", log).groups()
    return int(pid), host


def agent_of(pid):
    return psutil.Process(pid).parent().parent()


def on_two_nodes(cluster, *words, **env):
    return cluster.submit("-N2 --ntasks-per-node=2", shell("ddplaunch", *words), ".", env)


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "status", "verdict", "shown"),
    [
        ("exception", 1, "raised ValueError: bad batch", 'raise ValueError("bad batch")'),
        ("exit_3", 3, f"exited with status 3 at fault.py:{line_of('exit(3)')}", "failed: rank 3"),
        ("segfault", 139, "was killed by SIGSEGV", f"line {line_of('string_at')}, in segfault"),
        ("sigkill", 137, "was killed by SIGKILL", "hint: something outside killed it"),
        ("early_return", 1, "finished early, while other ranks still needed it", "in all_reduce"),
    ],
)
def test_fault_on_the_second_node_is_the_last_word(cluster, fault, status, verdict, shown):
    result = on_two_nodes(cluster, FAULT, fault, 3).finish()
    assert verdict_of(result.out) == f"rank 3 on {place_of(result.out, 3)[1]} {verdict}"
    assert result.status == status
    assert shown in report_of(result.out)
    assert result.out.count("Traceback") <= 1
    assert len(result.out.splitlines()) <= 4 + 1 + 25


@pytest.mark.core
@pytest.mark.parametrize(
    ("fault", "status", "shown"),
    [
        ("abort", 134, f"line {line_of('os.abort')}, in abort"),
        ("hard_exit", 7, "about to go"),
        ("cuda_memory", 1, "hint: the GPU's memory ran out"),
        ("full_shm", 1, "hint: /dev/shm may be full"),
    ],
)
def test_fault_on_one_node(fault, status, shown):
    result = ddplaunch("--nproc-per-node=2", "--shutdown-timeout=3", FAULT, fault, 1)
    assert result.status == status
    assert verdict_of(result.err).startswith(f"rank 1 on {HOST} ")
    assert shown in report_of(result.err)


def test_error_whose_finally_block_waits_gets_a_warning_and_the_job_goes_on():
    script = """
        import os, time, torch.distributed as dist
        try:
            if dist.get_rank() == 1: raise KeyError("lost key")
            while not os.path.exists("go"): time.sleep(0.05)
        finally:
            dist.barrier()
    """
    launch = Running(["ddplaunch", "--nproc-per-node=2", write("t.py", script)])
    launch.wait_for(f"warning: rank 1 on {HOST} raised KeyError: 'lost key', and has waited 10 s")
    write("go", "")
    assert verdict_of(launch.finish().err) == f"rank 1 on {HOST} raised KeyError: 'lost key'"


@pytest.mark.core
def test_mismatched_collective_gets_a_hint():
    result = ddplaunch("--nproc-per-node=2", FAULT, "wrong_size", 1)
    assert result.status != 0
    assert "hint: ranks called different collectives" in report_of(result.err)


@pytest.fixture
def small_cgroup():
    """The members file of a cgroup with 50 MB."""
    limits = {"/sys/fs/cgroup/memory": "memory.limit_in_bytes", "/sys/fs/cgroup": "memory.max"}
    for root, limit in limits.items():
        group = Path(root, f"ddplaunch-test-{uuid.uuid4().hex}")
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            group.mkdir()
            cleanup.callback(group.rmdir)
            with open(group / limit, "r+") as file:
                file.write(str(50 * 2**20))
            yield group / "cgroup.procs"
            return
    pytest.skip("no memory cgroup can be made here")


def test_out_of_memory_killer_is_named(small_cgroup):
    result = ddplaunch(
        "--nproc-per-node=2", FAULT, "out_of_memory", 1, env={"SMALL_CGROUP": small_cgroup}
    )
    assert result.status == 137
    assert (
        verdict_of(result.err)
        == f"rank 1 on {HOST} was killed by SIGKILL from the out-of-memory killer"
    )
    assert "hint: the node's memory ran out" in report_of(result.err)


def test_out_of_memory_report_shows_the_growth_and_what_to_ask_for(cluster, small_cgroup):
    script = """
        import os, time
        held = []
        for _ in range(5):
            held.append(b"x" * (100 << 20))
            time.sleep(1)
        print(os.getpid(), "has grown", flush=True)
        while not os.path.exists("go"):
            time.sleep(0.05)
        b"x" * 2**30
    """
    job = cluster.submit("--mem=2G", f"ddplaunch {write('t.py', script)}", ".")
    job.wait_for("has grown")
    small_cgroup.write_text(re.search(r"(\d+) has grown", job.log)[1])
    write("go", "")
    log = job.finish().out
    growth = re.search("memory on the fullest node: (.*)", report_of(log))[1]
    sizes = [float(size) for size in re.findall(r"(\d+) MB at", growth)]
    assert (len(sizes) >= 3, sizes) == (True, sorted(sizes)), growth
    assert "try --mem=3100M" in report_of(log)


def test_mistake_in_our_own_code_is_not_reported_as_the_scripts():
    hook = """
        import sys
        if "ddplaunch.rank.start" in sys.orig_argv:
            import torch.distributed
            del torch.distributed.PrefixStore
    """
    env = {"PYTHONPATH": write("changed/sitecustomize.py", hook).parent}
    result = ddplaunch(write("t.py", "import torch"), env=env)
    assert re.search(r"PrefixStore.*, inside ddplaunch$", verdict_of(result.err)), result.err
    assert "ddplaunch/rank/" in result.err
    assert "that is our bug" in result.err


def test_ranks_that_crash_alike_are_named_together():
    script = """
        import ctypes, signal, torch.distributed as dist
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        dist.barrier()
        ctypes.string_at(0)
    """
    result = ddplaunch("--nproc-per-node=2", write("t.py", script))
    assert verdict_of(result.err) == f"ranks 0-1 on {HOST} were killed by SIGSEGV"


def test_same_error_on_many_ranks_is_shown_once_and_its_victims_in_one_line():
    script = """
        import torch.distributed as dist, time
        dist.barrier()
        if dist.get_rank() < 3:
            raise OSError(f"shard {dist.get_rank()} is missing")
        time.sleep(600)
    """
    result = ddplaunch("--nproc-per-node=4", write("t.py", script))
    assert re.fullmatch(
        rf"ranks 0-2 on {HOST} raised OSError: shard \d is missing", verdict_of(result.err)
    )
    assert result.err.count("Traceback") == 1


def test_long_traceback_stands_whole_above_a_short_report():
    result = ddplaunch(FAULT, "deep", 0)
    whole, _, report = result.err.partition(f"ddplaunch: on rank 0 on {HOST}:")
    assert whole.count("in deep") == 61
    assert len(report.splitlines()) <= 25
    assert 'raise ValueError("bad batch")' in report


def test_import_error_on_one_node(cluster):
    write("only-gpu08/extra.py", "")
    script = """
        import os, sys, torch.distributed as dist
        sys.path.append(f"only-{os.uname().nodename}")
        import extra
        dist.init_process_group("gloo")
    """
    result = cluster.submit(
        "-w gpu08,gpu09", shell("ddplaunch", write("t.py", script)), "."
    ).finish()
    assert result.status == 1
    assert (
        verdict_of(result.out)
        == "rank 1 on gpu09 raised ModuleNotFoundError: No module named 'extra'"
    )


def test_rank_that_leaves_before_the_group_starts_does_not_make_the_others_wait():
    script = """
        import os, torch.distributed as dist
        if os.environ["RANK"] == "0":
            dist.init_process_group("gloo")
    """
    result = ddplaunch("--nproc-per-node=2", write("t.py", script))
    assert result.status == 1
    assert verdict_of(result.err).startswith(f"rank 1 on {HOST} finished early")


@pytest.mark.full
def test_hang_names_the_straggler_even_in_c_code(cluster):
    result = on_two_nodes(cluster, "--timeout=8", FAULT, "stuck_in_c", 3).finish()
    host = place_of(result.out, 3)[1]
    assert result.status == 1
    assert (
        verdict_of(result.out)
        == f"rank 3 on {host} held up the others until a collective timed out"
    )
    assert (
        f"ranks 0-2 wait in all_reduce at fault.py:{line_of('all_reduce(torch.ones(1))')}; "
        f"rank 3 on {host} is at fault.py:{line_of('PyDLL')}"
    ) in report_of(result.out)


@pytest.mark.full
def test_stacks_shows_a_running_job_without_disturbing_it(cluster):
    script = """
        import os, time, torch.distributed as dist
        print("up", flush=True)
        while dist.get_rank() == 3 and not os.path.exists("go"): time.sleep(0.05)
        dist.barrier()
    """
    job = on_two_nodes(cluster, write("t.py", script))
    job.wait_for("up\n", 4)
    expected = r"ranks 0-2 wait in barrier at t.py:4\nrank 3 on gpu\d+ is at t.py:3\n"

    def shown():
        return succeeded(cluster.run("head", "ddplaunch", "stacks", job.id)).out

    wait_until(lambda: re.fullmatch(expected, shown()), shown, deadline_s=60)
    write("go", "")
    succeeded(job.finish())
    ended = cluster.run("head", "ddplaunch", "stacks", job.id)
    assert (ended.status, "is COMPLETED" in ended.err) == (1, True)


@pytest.mark.full
@pytest.mark.parametrize(
    ("rank", "verdict"),
    [
        (2, "ranks 2-3 on {} were lost: its agent died"),
        (0, "the lead, with ranks 0-1 on {}, was lost: its agent died"),
    ],
)
def test_killed_agent(cluster, rank, verdict):
    job = on_two_nodes(cluster, FAULT, "idle", 3)
    job.wait_for("has pid", 4)
    pid, host = place_of(job.log, rank)
    agent_of(pid).kill()
    result = job.finish()
    assert (result.status, verdict_of(result.out)) == (1, verdict.format(host))


@pytest.mark.full
@pytest.mark.parametrize(("lost", "rank"), [("gpu09", 1), ("gpu08", 0)])
def test_node_that_drops_off_the_network_is_named(cluster, lost, rank):
    job = cluster.submit(
        "-w gpu[08-10]", shell("ddplaunch", "--node-timeout=10", FAULT, "idle", 2), "."
    )
    job.wait_for("has pid", 3)
    pids = [place_of(job.log, n)[0] for n in range(3)]
    cluster.filter(lost, "iifname != lo drop")
    wait_until(lambda: not any(map(psutil.pid_exists, pids)), "every rank's death")
    job.wait_for("ddplaunch: failed")
    assert verdict_of(job.log).startswith(f"rank {rank} on {lost} was lost: ")
    assert "--spare-nodes, --nnodes MIN:MAX or --requeue-on lost-node" in job.log
    cluster.filter(lost)
    assert job.finish().status == 1


@pytest.mark.full
def test_node_that_is_only_frozen_is_not_taken_for_dead(cluster):
    script = """
        import os, time, torch.distributed as dist
        print(f"rank {dist.get_rank()} has pid {os.getpid()} on -")
        time.sleep(50 if dist.get_rank() == 0 else 0)  # longer than a lost node may be silent
        print(f"rank {dist.get_rank()} is back")
        dist.barrier()
    """
    job = cluster.submit("-N2", shell("ddplaunch", write("t.py", script)), ".")
    job.wait_for("has pid", 2)
    agent = agent_of(place_of(job.log, 1)[0])
    frozen = [agent, *agent.children(recursive=True)]
    for process in frozen:
        process.suspend()
    job.wait_for("rank 0 is back")
    for process in frozen:
        process.resume()
    succeeded(job.finish())


STUBBORN = """
    import os, signal, subprocess, sys, time, torch.distributed as dist
    subprocess.Popen("setsid sleep 600 &", shell=True)
    if "deaf" in sys.argv:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: print("heard"))
    print(f"rank {dist.get_rank()} has pid {os.getpid()} on -")
    dist.barrier()
    assert "fail" not in sys.argv or dist.get_rank() == 0
    time.sleep(600)
"""


def start_stubborn(*words):
    launch = Running(["ddplaunch", "--nproc-per-node=2", write("t.py", STUBBORN), *words])
    launch.wait_for("has pid", 2)
    return launch


@pytest.mark.full
def test_rank_that_ignores_term_is_killed_with_its_daemons():
    result = start_stubborn("deaf", "fail").finish()
    assert "heard" in result.out
    assert verdict_of(result.err) == f"rank 1 on {HOST} raised AssertionError"


@pytest.mark.full
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_signal_to_the_agent_leaves_no_process(number):
    launch = start_stubborn()
    os.killpg(launch.process.pid, number)
    result = launch.finish()
    assert result.status == (-number if number == signal.SIGKILL else 128 + number)
    assert number == signal.SIGKILL or f"stopped by {number.name} from outside" in result.err
    assert "Traceback" not in result.err


def test_ctrl_c_while_torch_is_loading_never_starts_the_script():
    write("site-packages/torch.py", "import time; open('loading', 'w'); time.sleep(600)")
    script, env = write("t.py", "import torch; print('ran')"), {"PYTHONPATH": "site-packages"}
    launch = Running(["ddplaunch", "--shutdown-timeout=600", script], env)
    wait_until(lambda: os.path.exists("loading"), "the import")
    launch.wait_for("1 rank on 1 node")
    launch.process.send_signal(signal.SIGINT)
    assert launch.finish()[:2] == (130, "")


def test_second_ctrl_c_does_not_wait_for_the_script():
    launch = start_stubborn("deaf")
    launch.process.send_signal(signal.SIGINT)
    launch.wait_for("heard", 2)
    launch.process.send_signal(signal.SIGINT)
    assert launch.finish().status == 130


@pytest.mark.parametrize("victim", ["preloader", "store"])
def test_killed_helper_process_ends_the_job(victim):
    launch = start_stubborn()
    pids = [place_of(launch.out, rank)[0] for rank in (0, 1)]
    preloader = psutil.Process(pids[0]).parent()
    store = min(preloader.children(), key=lambda child: child.pid)
    (preloader if victim == "preloader" else store).kill()
    result = launch.finish()
    assert (result.status, verdict_of(result.err)) == (
        1,
        f"ranks 0-1 on {HOST} could not go on: its {victim} died",
    )


def test_scancel_leaves_no_process(cluster):
    job = on_two_nodes(cluster, write("t.py", STUBBORN))
    job.wait_for("has pid", 4)
    cluster.slurm("scancel", job.id)
    assert "stopped by SIGTERM from outside" in report_of(job.finish().out)


def test_ctrl_c_in_an_salloc_shell_stops_the_step(cluster):
    launch = cluster.start("head", "salloc", "-N2", "ddplaunch", write("t.py", STUBBORN))
    launch.wait_for("has pid", 2)
    (ours,) = psutil.Process(launch.process.pid).children()
    ours.send_signal(signal.SIGINT)
    result = launch.finish()
    assert result.status == 130
    assert "stopped by SIGINT from outside" in result.err


def test_agent_that_runs_out_of_files_says_so():
    command = "ulimit -n 64; exec ddplaunch --nproc-per-node=32 --no-python sleep 600"
    result = Running(["sh", "-c", command]).finish()
    assert result.status == 1
    assert "Too many open files" in verdict_of(result.err)


def test_teardown_has_a_deadline():
    script = "import time, torch\ntorch.distributed.destroy_process_group = lambda: time.sleep(600)"
    result = succeeded(ddplaunch("--shutdown-timeout=1", write("t.py", script)))
    assert "teardown took over 1 s" in result.err


RESTARTED = """
    import os, torch, torch.distributed as dist, ddplaunch
    ctx = ddplaunch.init()
    fresh = ctx.store.add(f"visits/{ctx.rank}", 1) == 1
    counts = ctx.restart_count, os.environ["TORCHELASTIC_RESTART_COUNT"]
    print("attempt", *counts, fresh, os.getppid())
    dist.barrier()
    if ctx.restart_count < 2 and ctx.rank == ctx.restart_count:
        raise RuntimeError(f"flaky {ctx.rank}")
    dist.barrier()
"""


@pytest.mark.core
def test_restart_reuses_the_preloader_with_a_fresh_store(cluster):
    body = shell("ddplaunch", "--max-restarts=2", "--log-dir=logs", write("t.py", RESTARTED))
    result = succeeded(cluster.submit("-w gpu08,gpu09", body, ".").finish())
    lines = [line.split() for line in result.out.splitlines() if line.startswith("attempt")]
    assert sorted(line[1:4] for line in lines) == [[n, n, "True"] for n in "001122"]
    assert len({line[4] for line in lines}) == 2
    assert "RuntimeError: flaky 1" in Path("logs/attempt-1/rank-1.log").read_text()
    report = json.loads(Path("logs/report.json").read_text())
    assert (report["version"], report["status"], report["hosts"]) == (1, 0, ["gpu08", "gpu09"])
    failures = [attempt["failure"] for attempt in report["attempts"]]
    assert [f and (f["kind"], f["ranks"], f["hosts"]) for f in failures] == [
        *(("error", [0], ["gpu08"]), ("error", [1], ["gpu09"]), None)
    ]


@pytest.mark.core
@pytest.mark.full
def test_restarts_run_out():
    result = ddplaunch("--nproc-per-node=2", "--max-restarts=1", write("t.py", RESTARTED))
    assert (result.status, verdict_of(result.err)) == (
        1,
        f"rank 1 on {HOST} raised RuntimeError: flaky 1",
    )


@pytest.mark.full
def test_each_host_without_slurm_prints_the_report_and_exits_with_its_status(hosts):
    command = ["ddplaunch", "--nnodes=2", "--rdzv-endpoint=gpu08", FAULT, "exit_3", 1]
    for launch in [hosts.start(host, *command) for host in ("gpu08", "gpu09")]:
        result = launch.finish()
        assert (result.status, verdict_of(result.err)[:36]) == (
            3,
            "rank 1 on gpu09 exited with status 3",
        )


@pytest.mark.full
def test_failure_under_users_own_srun_is_reported_once(cluster):
    result = cluster.submit("-N2 -n3", shell("srun", "ddplaunch", FAULT, "exit_3", 2), ".").finish()
    assert result.status == 3
    assert (
        len(re.findall(r"ddplaunch: failed: rank 2 on gpu\d+ exited with status 3", result.out))
        == 1
    )
