"""A rank behaves as under `python`, however it was started."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support.processes import SCRIPTS, Running, ddplaunch, run, succeeded, write
from support.ranks import WHERE, ranks_seen

pytestmark = pytest.mark.local

TWO = "--nproc-per-node=2"


@pytest.mark.soak
def test_a_rank_observes_the_same_under_fork_spawn_and_torchrun():
    def observe(*launcher):
        limited = ["sh", "-c", 'ulimit -Sn 1024 && exec "$@"', "sh"]
        script = [SCRIPTS / "observe.py", "--x", "a b", "--", "-m"]
        result = succeeded(run(*limited, *launcher, TWO, *script, env={"OMP_NUM_THREADS": 1}))
        assert "leaked" not in result.err
        first, second = (json.loads(Path(f"observed-{n}.json").read_text()) for n in (0, 1))
        assert all(a != b for a, b in zip(first["own"], second["own"], strict=True))
        return first["same"], second["same"]

    reference = observe("torchrun", "--standalone", "--local-addr=127.0.0.1")
    forked = observe("ddplaunch", "--start=fork")
    assert forked == observe("ddplaunch", "--start=spawn")
    for ours, theirs in zip(forked, reference, strict=True):
        assert ours.pop("env").items() >= theirs.pop("env").items()  # an old torchrun sets fewer
        assert ours == theirs


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_script_ends_as_under_python(start):
    write("helper.py", "log = open('module.txt', 'w'); log.write('from a module')")
    script = """
        import atexit, ctypes, pickle, threading, torch, torch.distributed as dist
        import helper

        class Point:
            def __del__(self, open=open):
                with open("del.txt", "w") as file:
                    file.write("finalised")

        def late():
            threading.main_thread().join()
            print("thread")

        def last():
            total = torch.ones(1)
            dist.all_reduce(total)
            print("atexit", total.item(), len(pickle.dumps(point)) > 0)

        point = Point()
        unflushed = open("unflushed.txt", "w")
        unflushed.write("kept")
        atexit.register(last)
        threading.Thread(target=late).start()
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"from C", ctypes.c_void_p(libc.fopen(b"c.txt", b"w")))
    """
    result = succeeded(ddplaunch("--start", start, "--quiet", write("t.py", script)))
    assert (result.out, result.err) == ("thread\natexit 1.0 True\n", "")
    texts = [Path(f"{name}.txt").read_text() for name in ("unflushed", "module", "del", "c")]
    assert texts == ["kept", "from a module", "finalised", "from C"]


@pytest.mark.full
def test_what_torch_holds_on_to_is_closed_and_native_libraries_run_their_destructors():
    write(
        "lib.c", '#include <stdio.h>\n__attribute__((destructor)) void end(void) { puts("end"); }'
    )
    script = """
        import ctypes, os, sys, torch
        class Last:
            def __del__(self, write=os.write): write(1, b"finalised\\n")
        last = Last()
        torch.held = Last  # and with it, our globals
        torch.left_open = open("left.txt", "w")
        torch.left_open.write("flushed")
        [ctypes.CDLL(path) for path in sys.argv[1:]]
    """
    assert succeeded(ddplaunch(write("t.py", script))).out == "finalised\n"
    assert Path("left.txt").read_text() == "flushed"
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    succeeded(run("cc", "-shared", "-fPIC", "-o", "lib.so", "lib.c"))
    assert ddplaunch("t.py", "./lib.so").out == "finalised\nend\n"


def test_data_loader_workers_by_fork_and_spawn_can_unpickle_a_class_from_main():
    script = """
        import ddplaunch
        from torch.utils.data import DataLoader

        ctx = ddplaunch.init()

        class Squares:
            def __len__(self): return 4
            def __getitem__(self, n): return n * n + ctx.world_size

        if __name__ == "__main__":
            for method in ("fork", "spawn")[: 2 - ctx.rank]:
                loader = DataLoader(
                    Squares(), num_workers=1, multiprocessing_context=method,
                    persistent_workers=True,
                )
                print(method, sum(loader).item())
    """
    result = succeeded(ddplaunch("--quiet", TWO, write("t.py", script)))
    assert sorted(result.out.splitlines()) == ["fork 22", "fork 22", "spawn 22"]
    assert result.err == ""


def test_traceback_has_only_the_users_frames_and_exit_handlers_still_run():
    script = """
        import atexit, time
        atexit.register(lambda: (time.sleep(0.5), print("atexit")))
        def fail(): raise ValueError("no")
        fail()
    """
    path = write("t.py", script)
    result = ddplaunch(path)
    assert (result.status, result.out) == (1, "atexit\n")
    assert run("python", path).err in result.err


@pytest.mark.full
def test_function_gets_the_context_if_it_takes_one():
    script = """
        import torch.distributed as dist
        def main(ctx): print("main", ctx.rank, ctx.world_size)
        def plain(): print("plain", dist.get_world_size())
        if __name__ == "__main__": print("guard")
    """
    write("t.py", script)
    assert sorted(ddplaunch(TWO, "t.py:main").out.splitlines()) == ["main 0 2", "main 1 2"]
    assert ddplaunch("-m", "t:plain").out == "plain 1\n"
    missing = ddplaunch("t.py:mian")
    assert missing.status == 2
    assert "t.py has no function 'mian'" in missing.err


def test_module_runs_as_under_python_m():
    write("pkg/__init__.py", "")
    write("pkg/size.py", "SIZE = 3")
    write(
        "pkg/__main__.py",
        "import sys; from .size import SIZE; print(__name__, sys.argv, SIZE, sys.path[0])",
    )
    assert (
        ddplaunch("-m", "pkg", "--lr", "1").out
        == succeeded(run("python", "-m", "pkg", "--lr", "1")).out
    )


def test_users_files_named_like_standard_modules_do_not_break_the_launcher():
    write("argparse.py", "raise SystemExit('ours')")
    write("json.py", "raise SystemExit('ours')")
    assert run("python", "-m", "ddplaunch", write("src/t.py", "print('ran')")).out == "ran\n"


@pytest.mark.full
def test_program_gets_the_variables_and_can_join_the_store():
    ranks_seen(ddplaunch(TWO, "--no-python", "sh", "-c", f'python "{WHERE}"; exit $?'))


def test_arguments_arrive_byte_for_byte():
    words = ["two words", "$(id)", "", "--dry-run", "--", "naïve", os.fsdecode(b"\xff")]
    result = ddplaunch(
        "--start=spawn", write("t.py", "import sys; print(ascii(sys.argv[1:]))"), *words
    )
    assert result.out == ascii(words) + "\n"


def test_hydra_finds_its_config_beside_the_script():
    write("app/conf/config.yaml", "lr: 0.1\nname: base")
    script = """
        import hydra

        @hydra.main(config_path="conf", config_name="config", version_base=None)
        def main(config): print(config.name, config.lr)

        if __name__ == "__main__": main()
    """
    assert ddplaunch(write("app/t.py", script), "lr=0.5").out == "base 0.5\n"


def test_remote_debugger_has_history_and_outlives_ctrl_c_and_help_is_printed_once(cluster):
    write("t.py", "import os; answer = 41; os.environ['RANK'] == '1' and breakpoint()")
    write("help.py", "import argparse; argparse.ArgumentParser().parse_args()")
    line = "salloc -Q -N2 sh -c 'trap : INT; ddplaunch help.py --help; ddplaunch t.py'"
    session = cluster.start(
        "head", "script", "-qec", line, "/dev/null", stdin=subprocess.PIPE, env={"TERM": "xterm"}
    )
    for keys, awaited, count in [
        (b"", "(Pdb) ", 1),
        (b"p 'x' * answer\r", "(Pdb) ", 2),
        (b"\x03", "waits in the debugger", 1),
        (b"\x1b[A\r", "x" * 41, 2),
    ]:
        os.write(session.process.stdin.fileno(), keys)
        session.wait_for(awaited, count)
        time.sleep(0.5)  # readline takes the terminal just after the prompt is shown.
    os.write(session.process.stdin.fileno(), b"c\r")
    assert (session.wait().status, session.out.count("usage:"), "warning" in session.out) == (
        0,
        1,
        False,
    )


def test_breakpoint_works_in_a_terminal_with_one_rank():
    write("t.py", "import sys; answer = 41; breakpoint(); print('tty', sys.stdout.isatty())")
    session = Running(["script", "-qec", "ddplaunch t.py", "/dev/null"], stdin=subprocess.PIPE)
    session.wait_for("(Pdb) ")
    session.process.stdin.write(b"p answer + 1\nc\n")
    session.process.stdin.flush()
    result = succeeded(session.finish())
    assert "42" in result.out
    assert "tty True" in result.out


def test_variables_set_before_importing_torch_are_honoured():
    write("settings.py", "import os; os.environ['OMP_NUM_THREADS'] = '1'")
    script = (
        "import settings, torch; print(torch.get_num_threads(), torch.distributed.is_initialized())"
    )
    result = succeeded(ddplaunch(write("t.py", script), env={"OMP_NUM_THREADS": 2}))
    assert result.out == "1 True\n"
    assert "settings.py:1 may affect later imports" in ddplaunch("--dry-run", "t.py").out


@pytest.mark.parametrize("kind", [["t.py"], ["--no-python", "echo"]], ids=["script", "program"])
def test_local_rank_is_filled_in_and_other_dollars_stay(kind):
    write("t.py", "import sys, torch; print(*sys.argv[1:])")
    result = succeeded(ddplaunch(TWO, *kind, "a${local_rank}", "$local_rank", "$$", "${rank}"))
    assert sorted(result.out.splitlines()) == ["a0 0 $$ ${rank}", "a1 1 $$ ${rank}"]


def test_warning_signals_can_be_left_at_their_default():
    write("t.py", "import signal, torch; signal.raise_signal(signal.SIGUSR2)")
    succeeded(ddplaunch("t.py"))
    assert ddplaunch("--ignore-signals=USR1", "t.py").status == 128 + signal.SIGUSR2


def test_import_and_help_do_not_load_torch():
    for command in (["-c", "import ddplaunch"], ["-m", "ddplaunch", "--help"]):
        result = succeeded(run("python", "-X", "importtime", *command))
        assert "ddplaunch" in result.err
        assert not [
            line for line in result.err.splitlines() if line.split("|")[-1].strip() == "torch"
        ]
