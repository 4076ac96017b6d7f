"""An output that is blocked, closed or full loses no signal, restart or requeue."""

import json
import os
import signal
from pathlib import Path

import pytest
from support.processes import Running, run, succeeded, wait_until, write
from support.reports import verdict_of

pytestmark = pytest.mark.local


@pytest.fixture
def unread():
    """A pipe named `log`, whose reader does not read."""
    os.mkfifo("log")
    with open(os.open("log", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        os.set_blocking(reader.fileno(), True)
        yield reader


def test_restart_does_not_wait_for_the_logs_reader_and_no_line_is_lost(unread):
    program = """
        [ $TORCHELASTIC_RESTART_COUNT = 1 ] && exec touch restarted
        [ $RANK = 0 ] && exec yes
        sleep 1; echo last words; exit 7
    """
    command = "exec ddplaunch --nproc-per-node=2 --max-restarts=1 --no-python sh p.sh >log"
    write("p.sh", program)
    launch = Running(["sh", "-c", command])
    wait_until(Path("restarted").exists, lambda: launch.err)
    assert unread.read().count(b"last words\n") == 1
    succeeded(launch.finish())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signal_ends_a_job_whose_log_is_blocked(unread, number):
    flags = "--shutdown-timeout=1 --nproc-per-node=2 --log-dir=logs --no-python"
    launch = Running(["sh", "-c", f"exec ddplaunch {flags} yes >log 2>&1"])
    own_log = Path("logs/attempt-0/rank-0.log")
    wait_until(lambda: own_log.exists() and own_log.stat().st_size, "output")
    launch.process.send_signal(number)
    assert launch.finish().status == 128 + number
    assert json.loads(Path("logs/report.json").read_text())["status"] == 128 + number


@pytest.mark.parametrize("name", ["attempt-0/rank-0.log", "report.json"])
def test_signal_ends_a_job_whose_file_hangs_on_opening(name):
    Path("logs/attempt-0").mkdir(parents=True)
    os.mkfifo(f"logs/{name}")
    flags = ["--shutdown-timeout=1", "--log-dir=logs", "--no-python"]
    launch = Running(["ddplaunch", *flags, "sh", "-c", "echo up; sleep 600"])
    launch.wait_for("up\n")
    launch.process.terminate()
    assert launch.finish().status == 143


def test_signal_ends_a_launch_whose_settings_file_hangs_on_reading():
    os.mkfifo("nccl.conf")
    launch = Running(["ddplaunch", "--no-python", "true"], {"NCCL_CONF_FILE": "nccl.conf"})
    with open("nccl.conf", "w"):  # This returns once the agent has opened it.
        launch.process.terminate()
        assert launch.finish().status == 143


@pytest.mark.full
@pytest.mark.parametrize(
    "launcher", ["ddplaunch", "srun sh -c 'exec \"$@\" >log 2>&1' - ddplaunch"]
)
def test_blocked_log_loses_no_requeue(cluster, unread, launcher):
    script = """
        import ddplaunch
        ctx = ddplaunch.init()
        print("x\\n" * 200_000)
        ctx.requeue()
    """
    body = f"exec {launcher} {write('t.py', script)} >log 2>&1"
    job = cluster.submit("-N1", body, ".")
    wait_until(lambda: job.field("Restarts") != "0", "the requeue")


def test_full_disk_fails_the_job_only_at_its_end():
    program = "sh -c 'echo result; sleep 0.5; touch finished'"
    result = run("sh", "-c", f"ddplaunch --log-dir=logs --no-python {program} >/dev/full")
    assert (result.status, Path("finished").exists()) == (1, True)
    assert "No space left on device" in verdict_of(result.err)
    assert json.loads(Path("logs/report.json").read_text())["status"] == 1


def test_full_disk_under_a_batch_shell(cluster):
    result = cluster.submit("-N2", "ddplaunch --no-python echo result >/dev/full", ".").finish()
    assert (result.status, "No space left on device" in verdict_of(result.out)) == (1, True)


@pytest.mark.parametrize("closed", ["2>&-", ">&-", "<&-", "<&- >&- 2>&-"])
def test_closed_stream_is_no_fault(closed):
    succeeded(run("sh", "-c", f"ddplaunch --no-python sh -c 'echo hi; touch ran' {closed}"))
    assert Path("ran").exists()


PIPELINE = "set -o pipefail; ddplaunch --no-python yes | head -1"


def test_reader_that_leaves_ends_the_job():
    assert run("bash", "-c", PIPELINE)[:2] == (141, "y\n")


def test_reader_that_leaves_ends_the_job_under_salloc(cluster):
    result = cluster.run("head", "salloc", "-N2", "bash", "-c", PIPELINE)
    assert (result.status, result.out) == (129, "y\n")
    assert "whatever read the job's output has left" in result.err
