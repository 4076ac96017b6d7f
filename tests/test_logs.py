"""Output arrives whole, unchanged and where it was asked for."""

import re
from pathlib import Path

import pytest
from support.cluster import shell
from support.processes import UNTIL_GO, Running, ddplaunch, run, succeeded, write

pytestmark = pytest.mark.local

TWO = "--nproc-per-node=2"
BOTH_STREAMS = ["--no-python", "sh", "-c", "echo out$RANK; echo err$RANK >&2"]
IN_PIECES = """
    import os
    letter = b"abcd"[int(os.environ["RANK"]) :][:1]
    for length in [1, 100, 1500, 70_000] * 25:
        for _ in range(3):
            os.write(1, letter * length)
        os.write(1, b"\\xff\\n")
"""


def assert_whole_lines(text):
    expected = [letter * 3 * n + "\udcff" for letter in "abcd" for n in [1, 100, 1500, 70_000] * 25]
    same = sorted(text.splitlines()) == sorted(expected)  # too long for pytest to compare
    assert same


def test_lines_never_tear_and_any_bytes_pass():
    result = ddplaunch("--nproc-per-node=4", "--no-python", "python", write("t.py", IN_PIECES))
    assert_whole_lines(succeeded(result).out)


def test_lines_never_tear_through_srun(cluster):
    body = shell("ddplaunch", "--quiet", TWO, "--no-python", "python", write("t.py", IN_PIECES))
    assert_whole_lines(succeeded(cluster.submit("-N2", body, ".").finish()).out)


def test_progress_bar_draws_through_srun_before_its_line_ends(cluster):
    bar = rf'[ $RANK = 1 ] || exit 0; printf "\r50%%"; {UNTIL_GO}; printf "\r100%%\n"'
    job = cluster.submit("-N2", shell("ddplaunch", "--quiet", "--no-python", "sh", "-c", bar), ".")
    job.wait_for("\r50%")
    write("go", "")
    assert succeeded(job.finish()).out == "\r50%\r100%\n"


def test_streams_keep_their_order_in_one_file():
    program = "for n in 1 2 3; do echo out$n; echo err$n >&2; done"
    result = run(
        "sh", "-c", shell("ddplaunch", "--quiet", "--no-python", "sh", "-c", program) + " 2>&1"
    )
    assert result.out.split() == ["out1", "err1", "out2", "err2", "out3", "err3"]


@pytest.mark.full
def test_a_gigabyte_of_output_does_not_grow_the_agent():
    half = "head -c 250000000"
    program = f"yes $(seq 30) | {half}; {half} /dev/zero; echo written >&2; {UNTIL_GO}"
    command = shell("ddplaunch", TWO, "--no-python", "sh", "-c", program)
    launch = Running(["sh", "-c", f"exec {command} >/dev/null"])
    launch.wait_for("written", 2)
    status = Path(f"/proc/{launch.process.pid}/status").read_text()
    write("go", "")
    succeeded(launch.finish())
    assert int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) < 100_000


def test_reader_that_leaves_ends_the_job_as_under_python():
    assert run("sh", "-c", "ddplaunch --no-python yes | head -n1").out == "y\n"


@pytest.mark.parametrize(
    ("flags", "out", "err", "logged"),
    [
        (
            ["--tag-output"],
            ["[rank 0] out0", "[rank 1] out1"],
            ["[rank 0] err0", "[rank 1] err1"],
            None,
        ),
        (["--log-dir=logs"], ["out0", "out1"], ["err0", "err1"], ["err1", "out1"]),
        (["--log_dir=logs", "--redirects=1:1"], ["out0"], ["err0", "err1"], ["err1", "out1"]),
        (
            ["--log-dir=logs", "-r3", "--tee=2", "--local_ranks_filter=0"],
            [],
            ["[rank 0] err0"],
            ["err1", "out1"],
        ),
    ],
)
def test_streams_go_where_the_flags_say(flags, out, err, logged):
    result = succeeded(ddplaunch("--quiet", TWO, *flags, *BOTH_STREAMS))
    assert (sorted(result.out.splitlines()), sorted(result.err.splitlines())) == (out, err)
    log = Path("logs/attempt-0/rank-1.log")
    assert (sorted(log.read_text().split()) if log.exists() else None) == logged


def test_redirects_without_a_folder_say_where_the_files_are(tmp_path):
    result = succeeded(ddplaunch("--redirects=3", *BOTH_STREAMS, env={"TMPDIR": tmp_path}))
    folder = Path(re.search(r"logs in (\S+)", result.err)[1])
    assert sorted((folder / "attempt-0/rank-0.log").read_text().split()) == ["err0", "out0"]
