"""What runs under python runs the same here: output, files and status."""

import os
import signal
import textwrap
from pathlib import Path

import pytest
from support.processes import UNTIL_GO, Running, ddplaunch, run, succeeded, write
from support.reports import HOST, verdict_of

pytestmark = pytest.mark.local

POOL = """
    import dataclasses, multiprocessing, torch
    @dataclasses.dataclass
    class Square:
        value: int
    def work(square):
        return Square(square.value ** 2)
    if __name__ == "__main__":
        with multiprocessing.get_context("{}").Pool(1) as pool:
            print(pool.map(work, [Square(2), Square(3)]))
"""
LOADER = """
    import collections, torch
    Sample = collections.namedtuple("Sample", "x")
    class Data(torch.utils.data.Dataset):
        def __len__(self): return 2
        def __getitem__(self, n): return Sample(torch.tensor(n))
    if __name__ == "__main__":
        how = dict(num_workers=1, multiprocessing_context="{}")
        print(list(torch.utils.data.DataLoader(Data(), **how)))
"""
LIKE_PYTHON = {
    "spawn-pool": POOL.format("spawn"),
    "fork-pool": POOL.format("fork"),
    "forkserver-loader": LOADER.format("forkserver"),
    "arguments": "import os, sys; print(sys.argv, __name__, os.path.basename(sys.path[0]))",
    "exit-status": "import atexit, sys; atexit.register(print, 'bye'); sys.exit(4)",
    "unclosed-file": "log = open('log.txt', 'w'); log.write('kept'); raise ValueError",
    "own-alarm": """
        import signal, time
        signal.signal(signal.SIGALRM, lambda *_: exit(print("rang")))
        signal.setitimer(signal.ITIMER_REAL, 0.1); time.sleep(60)
    """,
    "own-rpc": """
        import os
        from torch.distributed import rpc
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
        rpc.init_rpc("me", rank=0, world_size=1)
        print(rpc.rpc_sync("me", min, args=(2, 1)))
        rpc.shutdown()
    """,
    "child-with-own-rendezvous": """
        import multiprocessing
        def work():
            import torch.distributed as dist
            dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=0, world_size=1)
            print(dist.get_world_size())
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=work).start()
    """,
}


def outcome(hosts, launcher, script, folder):
    Path(folder).mkdir()
    result = hosts.run("gpu08", *launcher, script, "a b", ":", cwd=folder)
    files = {file.name: file.read_text() for file in Path(folder).iterdir()}
    assert result.out or files, result.err
    return result.status, result.out, files


@pytest.mark.soak
@pytest.mark.parametrize("habit", LIKE_PYTHON)
def test_same_as_under_python(hosts, habit):
    script = write("src/t.py", LIKE_PYTHON[habit])
    ours = outcome(hosts, ["ddplaunch", "--start=fork"], script, "ours")
    assert ours == outcome(hosts, ["python"], script, "theirs")


def test_timeout_holds_when_a_framework_passes_torchs_default():
    script = """
        import datetime, time, torch.distributed as dist
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=1800))
        time.sleep(600 * dist.get_rank())
        dist.barrier()
    """
    result = ddplaunch("--nproc-per-node=2", "--timeout=4", write("t.py", script))
    assert verdict_of(result.err).startswith(f"rank 1 on {HOST} held up the others")


def test_killed_rank_leaves_no_shared_memory():
    script = """
        import os, torch
        from multiprocessing import shared_memory
        print(shared_memory.SharedMemory(create=True, size=100).name)
        batches = iter(torch.utils.data.DataLoader([1] * 100, num_workers=1)); next(batches)
        os.kill(os.getpid(), 9)
    """
    names = ddplaunch("--max-restarts=1", write("t.py", script)).out.split()
    assert [Path("/dev/shm", name).exists() for name in names] == [False, False]


def test_hup_is_ignored_under_nohup():
    launch = Running(
        ["nohup", "ddplaunch", "--no-python", "sh", "-c", f"echo $$ ready; {UNTIL_GO}"]
    )
    launch.wait_for("ready")
    for pid in (launch.process.pid, int(launch.out.split()[0])):
        os.kill(pid, signal.SIGHUP)
    write("go", "")
    succeeded(launch.finish())


def test_caller_may_ignore_sigchld():
    result = run("env", "--ignore-signal=CHLD", "ddplaunch", "--no-python", "sh", "-c", "exit 3")
    assert (result.status, "Traceback" in result.err) == (3, False)


def test_dry_run_into_a_closed_pipe_has_no_traceback():
    caller = """
        import os, subprocess
        reader, writer = os.pipe(); os.close(reader)
        print(subprocess.call(["ddplaunch", "--dry-run", "--no-python", "true"], stdout=writer))
    """
    assert run("python", "-c", textwrap.dedent(caller)) == (0, "141\n", "")


def test_line_after_a_progress_bar_is_tagged():
    program = r"printf '\r50%%'; sleep 0.3; printf '\r   \r'; sleep 0.3; echo logged"
    assert ddplaunch("--tag-output", "--no-python", "sh", "-c", program).out.endswith(
        "\r[rank 0] logged\n"
    )
