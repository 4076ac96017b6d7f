"""--hosts, from a host that runs no rank, through a real sshd."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest
from support.history import runs
from support.ledger import LEDGER, assert_no_two_copies, await_hosts
from support.meetings import TELL, errors, told
from support.processes import assert_none_left, ddplaunch, marked, succeeded, wait_until, write
from support.reports import verdict_of
from support.ssh import serve_ssh

pytestmark = pytest.mark.local

ODD_WORDS = ["a b", "$(touch x)", "'\"", ":", "", "*", "é\udcff", "two\nlines"]


@pytest.fixture
def start(hosts, tmp_path_factory):
    env = serve_ssh(hosts, tmp_path_factory.mktemp("ssh"), keyless=["gpu11"])
    return lambda *words, host="head", **more: hosts.start(
        host, "ddplaunch", *words, env=env | more
    )


def test_ranks_get_the_folder_python_and_words_and_one_report_names_the_failure(start):
    script = """
        import json, os, sys, time, torch.distributed as dist
        seen = [os.uname().nodename, os.getcwd(), sys.executable, os.environ["MINE"], sys.argv[1:]]
        print(dist.get_rank(), json.dumps(seen), "x" * 5000)
        while not os.path.exists("go"):
            time.sleep(0.05)
        assert dist.get_rank() != 1, "bad shard"
        dist.barrier()
    """
    launch = start(
        "--hosts=first,gpu09", write("t.py", script), *ODD_WORDS, MINE="1", DDPLAUNCH_SECRET="hush"
    )
    launch.wait_for("x" * 5000, 2)
    assert not [p for p in psutil.process_iter(["cmdline"]) if "hush" in str(p.info["cmdline"])]
    write("go", "")
    result = launch.finish()
    seen = {line[0]: json.loads(line[2:-5000]) for line in result.out.splitlines()}
    same = [os.getcwd(), sys.executable, "1", ODD_WORDS]
    assert seen == {"0": ["gpu08", *same], "1": ["gpu09", *same]}
    assert (result.status, result.err.count("ddplaunch: failed")) == (1, 1)
    assert verdict_of(result.err) == "rank 1 on gpu09 raised AssertionError: bad shard"


def test_hosts_that_cannot_be_used_are_named_and_nothing_starts(hosts, start):
    hosts.filter("gpu10", "tcp dport 22 reject with tcp reset")
    for names, cause in (
        ("gpu[08-10]", r"gpu10 \(.*refused"),
        ("gpu08,gpu11", r"gpu11 \(.*Permission denied.*ssh-copy-id gpu11`\.$"),
    ):
        assert re.search(cause, *errors(start(f"--hosts={names}", *LEDGER).finish()))
    assert not Path("ledger").exists()


@pytest.mark.parametrize("how", ["Ctrl-C", "KILL", "one ssh killed", "cut off"])
def test_nothing_is_left_running(hosts, start, how):
    write("slow-gpu09", "")
    host = "gpu09" if how == "Ctrl-C" else "head"
    launch = start("--hosts=gpu08,gpu09", "--shutdown-timeout=1", *LEDGER, host=host)
    await_hosts(["gpu08", "gpu09"], lambda: launch.err)
    if how == "one ssh killed":
        next(p for p in marked(launch.mark) if p.name() == "ssh" and "gpu09" in p.cmdline()).kill()
    elif how == "cut off":
        hosts.filter("head", "iifname != lo drop")
    else:
        launch.process.send_signal(signal.SIGINT if how == "Ctrl-C" else signal.SIGKILL)
    result = launch.wait()
    assert_none_left(launch.mark)
    status, words = {
        "Ctrl-C": (130, "stopped by SIGINT"),
        "KILL": (-9, ""),
        "one ssh killed": (129, "stopped by SIGHUP from outside, first seen on gpu09"),
        "cut off": (1, "gpu08, gpu09 were lost"),
    }[how]
    assert (result.status, words in result.err) == (status, True), result.err


def test_spare_takes_over_and_the_launch_ends_with_the_ranks_status(hosts, start):
    launch = start("--hosts=gpu[08-10]", "--spare-nodes=1", *LEDGER)
    await_hosts(["gpu08", "gpu09"], lambda: launch.err)
    hosts.cut("gpu09")
    await_hosts(["gpu08", "gpu10"], lambda: launch.err)
    write("go", "")
    assert succeeded(launch.finish()).err.endswith("was spent training\n")
    assert_no_two_copies()


def test_users_own_settings_of_ssh_and_a_busy_jump_host_do_no_harm(hosts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ssh")
    env = serve_ssh(hosts, folder, MaxStartups=1)
    own = "Host gpu09 gpu10 gpu11\nProxyJump gpu08\nRemoteCommand bash -l\n"
    own += f"ControlMaster auto\nControlPath {folder}/%h\n"
    (folder / "config").write_text(own + (folder / "config").read_text())
    assert (
        told(hosts.run("head", "ddplaunch", "--hosts=gpu[09-11]", *TELL, env=env))["host"]
        == hosts.nodes[1:]
    )

    master = hosts.start("head", "ssh", "-oRemoteCommand=none", "-N", "gpu09", env=env)
    wait_until((folder / "gpu09").exists, lambda: master.err)
    launch = hosts.start("head", "ddplaunch", "--hosts=gpu09", *LEDGER, env=env)
    await_hosts(["gpu09"], lambda: launch.err)
    hosts.cut("gpu09")
    assert errors(launch.wait())[0].startswith("gpu09 was lost: ")
    assert master.process.poll() is None


@pytest.mark.full
def test_packed_sweep_from_a_pipe_uses_the_slots_of_every_host(hosts, tmp_path_factory):
    script = """
        import glob, os, sys, time
        open(f"on-{os.uname().nodename}", "w").close()
        while len(glob.glob("on-*")) < 2:
            time.sleep(0.05)
        assert sys.argv[-1] != "2", "bad value"
    """
    write("t.py", script)
    line = r"""printf '{"n": %d}\n' 0 1 2 3 |
        ddplaunch --hosts=gpu08,gpu09 --pack=1 --sweep-file=/dev/stdin t.py"""
    env = serve_ssh(hosts, tmp_path_factory.mktemp("ssh"))
    result = hosts.run("head", "sh", "-c", line, env=env)
    assert re.match(r"1 of 4 tasks \(2\); in \S+, rank 0 on gpu0[89] ", verdict_of(result.err))
    tasks = runs()
    assert [run["state"] for run in tasks] == ["completed", "completed", "failed", "completed"]
    assert "bad value" in ddplaunch("logs", tasks[2]["id"]).out
