"""Preloading never changes what a rank observes."""

import gzip
import json
import os
import shutil
import textwrap
from pathlib import Path

import pytest
from support.gpus import fake_gpus
from support.processes import Running, ddplaunch, run, succeeded, write

TWO = "--nproc-per-node=2"
SITE = {"PYTHONPATH": "site-packages"}
HEADER = "import os, sys, torch\n"
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")

# Each library's source, which defines `seen`, and what a dry run says of it. `seen` is equal with
# and without preloading; `own` differs from rank to rank.
HABITS = {
    "reads_rank": ("seen = os.environ['RANK']", "reads RANK at reads_rank.py:2"),
    "tests_rank": ("seen = 'LOCAL_RANK' in os.environ", "reads LOCAL_RANK"),
    "reads_bytes": ("seen = os.environb[b'WORLD_SIZE'].decode()", "reads WORLD_SIZE"),
    "copies_all": ("env = dict(os.environ)\nseen = lambda: env['RANK']", "copy of the variables"),
    "scans_all": ("seen = [v + '' for k, v in os.environ.items() if k == 'RANK']", ""),
    "reads_in_c": (
        "import ctypes\nget = ctypes.CDLL(None).getenv\nget.restype = ctypes.c_char_p\n"
        "seen = str(get(b'RANK'))",
        "reads variables in C",
    ),
    "hides_read": ("try: seen = os.environ['RANK']\nexcept BaseException: seen = 0", "reads RANK"),
    "draws": ("import random\nown = random.random()", "global random generator"),
    "draws_torch": ("own = torch.rand(1).item()", "global random generator"),
    "draws_numpy": ("import numpy\nown = numpy.random.rand()", "global random generator"),
    "has_rng": ("import numpy\nown = numpy.random.default_rng().random", "draws a random number"),
    "draws_own": ("import random\nown = random.Random().random()", "draws a random number"),
    "has_uuid": ("import uuid\nown = uuid.uuid4().hex", "draws a random number"),
    "keeps_pid": ("pid = os.getpid()\nseen = lambda: pid == os.getpid()", "its process id"),
    "keeps_time": ("import time\nown = time.time_ns()", "reads the clock"),
    "keeps_date": ("import datetime\nown = (lambda: str(datetime.datetime.now()))()", "clock"),
    "seeds_own": ("own = torch.Generator().seed()", "draws a random number"),
    "has_thread": (
        "import threading\nt = threading.Thread(target=threading.Event().wait, daemon=True)\n"
        "t.start()\nseen = t.is_alive",
        "starts a thread",
    ),
    "computes": (
        "work = lambda: torch.ones(1 << 20).sum().item()\nwork()\nseen = work",
        "starts a thread",
    ),
    "has_file": ("file = open(__file__, 'rb', 0)\nseen = lambda: len(file.read())", "py open"),
    "has_socket": (
        "import socket\ns = socket.socket()\nown = os.fstat(s.fileno()).st_ino",
        "socket",
    ),
    "has_lock": (
        "import multiprocessing\nlock = multiprocessing.Lock()\nseen = lambda: lock.acquire(False)",
        "ranks would share",
    ),
    "has_process": ("import psutil\nme = psutil.Process()\nown = me.pid", "its own process"),
    "sets_read": (
        "os.environ['READ_BEFORE'] = '1'\nseen = lambda: sys.modules['__main__'].x",
        "sets",
    ),
    "writes": ("with open('written', 'a') as f: f.write('x')", "writes written"),
    "has_child": ("os.system('printf y >> written')", "starts a process"),
    "handles": (
        "import signal\nsignal.signal(signal.SIGUSR2, print)\n"
        "seen = lambda: signal.getsignal(signal.SIGUSR2) is print",
        "handles signals",
    ),
    "binds": (
        "from torch.distributed import init_process_group\n"
        "seen = lambda: init_process_group is torch.distributed.init_process_group",
        "binds or replaces init_process_group",
    ),
    "asks_group": ("seen = torch.distributed.is_initialized()", "asks for the process group"),
    "uses_project": ("import project\nseen = project.RANK", "not an installed package"),
    "uses_habit": ("import clean_part, reads_rank\nseen = reads_rank.seen", "reads RANK"),
    "sets_for_next": ("os.environ['MODE'] = os.environ['RANK']", "reads RANK"),
    "reads_mode": ("seen = os.environ.get('MODE')", "reads MODE, which is set before"),
    "configures": ("import settings\nsettings.level = os.environ['RANK']", "reads RANK"),
    "configured": ("import settings\nseen = settings.level", "an import before it changes"),
    "patches": ("import math\nmath.tau = os.environ['RANK']", "reads RANK"),
    "patched": ("from math import tau as seen", "uses tau, which an import before it changes"),
    "reads_scripts": ("seen = os.environ.get('OF_SCRIPT')", "reads OF_SCRIPT, which is set"),
    "crashes_early": ("if not torch.distributed.group.WORLD: os._exit(3)", "ends the process"),
}
SAFE = {
    "clean_part": "seen = 1",
    "reads_shared": "seen = os.environ['HOME'], os.getcwd()",
    "scans_prefix": "seen = [v for k, v in dict(os.environ).items() if k.startswith('MY_')]",
    "reads_scene": "import __main__\nargv = [*sys.argv]\n"
    "path, file = sys.path[0], __main__.__file__\n"
    "seen = lambda: (argv, path, file, __main__ is sys.modules['__main__'])",
    "binds_clock": "from time import time\nimport time as t\nclass C: now = t.time\n"
    "seen = lambda: (time is t.time, C().now() > 0)",
    "has_generator": "import random\nown = random.Random().random",
    "talks": "import warnings\nprint('hello')\nwarnings.warn('old', FutureWarning, 2)",
    "minds_forks": "forks = []\nos.register_at_fork(after_in_child=lambda: forks.append(1))\n"
    "seen = forks",
    "ends": """
import atexit, gzip
def note(text, open=open): print(text, file=open(f"end-{os.environ['RANK']}", "a"))
class Last:
    def __del__(self): note("finalised")
last, held = Last(), []
atexit.register(note, "handler")
def seen():
    held.append(gzip.open(f"end-{os.environ['RANK']}.gz", "wt"))
    held[0].write("whole")
""",
    "lazy": "def __getattr__(name):\n  if name != 'Member': raise AttributeError(name)\n"
    "  import lazy_part\n  return 1",
}
REPORT = """
lazy.Member
def value(module, name):
    found = vars(sys.modules[module]).get(name)
    return found() if callable(found) else found
names = {names}
json.dump(
    dict(
        seen={{name: value(name, "seen") for name in names}},
        own={{name: value(name, "own") for name in names if "own" in vars(sys.modules[name])}},
        preloaded=sorted(before & {{*names, "lazy_part", "project", "after_effect"}}),
    ),
    open(f"rank-{{os.environ['RANK']}}.json", "w"),
)
"""


def install(**libraries):
    for name, source in libraries.items():
        write(f"site-packages/{name}.py", HEADER + textwrap.dedent(source))


def plan_of(*words, **how):
    return json.loads(succeeded(ddplaunch("--dry-run", "--json", *words, **how)).out)


def reasons(plan):
    return dict(line.split(": ", 1) for line in plan["not_preloaded"]["reason"].splitlines())


def take(name):
    data = Path(name).read_bytes()
    Path(name).unlink()
    return data


def test_libraries_with_habits_are_left_to_the_ranks_and_the_rest_is_preloaded():
    install(**{name: source for name, (source, _) in HABITS.items()}, **SAFE)
    install(settings="level = None", lazy_part="", after_effect="")
    write("project.py", "import os\nRANK = os.environ['RANK']")
    names = [*HABITS, *SAFE]
    lines = ["import sys\nbefore = set(sys.modules)", "import json, os, torch"]
    lines += ["x = os.getenv('READ_BEFORE')"]
    lines += ["os.environ['OF_SCRIPT'] = 'set'", *(f"import {name}" for name in names)]
    lines += ["sys.path.append('.')\nimport after_effect", REPORT.format(names=names)]
    script, env = write("t.py", "\n".join(lines)), {**SITE, "OMP_NUM_THREADS": 2}

    def observe(preload):
        result = succeeded(ddplaunch(TWO, "--quiet", preload, script, "a b", env=env))
        ranks = [json.loads(take(f"rank-{n}.json")) for n in (0, 1)]
        first, second = (rank.pop("own") for rank in ranks)
        assert first and not [name for name in first if first[name] == second[name]]
        ends = [(take(f"end-{n}"), gzip.decompress(take(f"end-{n}.gz"))) for n in (0, 1)]
        outputs = [sorted(text.splitlines()) for text in (result.out, result.err)]
        preloaded = [rank.pop("preloaded") for rank in ranks]
        return preloaded[1], (ranks, outputs, sorted(take("written")), ends)

    preloaded, observed = observe("--preload=auto")
    nothing, plain = observe("--preload=none")
    for ours, theirs in zip(observed, plain, strict=True):
        assert ours == theirs
    assert not nothing
    assert preloaded == sorted([*SAFE, "lazy_part"])
    assert observed[3] == [(b"handler\nfinalised\n", b"whole")] * 2

    plan = plan_of(TWO, script, env=env)
    expected = {name: why for name, (_, why) in HABITS.items()}
    expected["after_effect"] = f"may depend on t.py:{len(names) + 6}"
    assert plan["not_preloaded"]["value"] == list(expected)
    assert not {name: why for name, why in reasons(plan).items() if expected[name] not in why}
    assert set(SAFE) <= set(plan["preload"]["value"])
    assert not Path("written").exists()


FRAMEWORKS = """
    import sys
    before = set(sys.modules)
    import json, logging, os, random, signal, threading, warnings
    import accelerate, datasets, hydra, lightning, multiprocess, numpy, torch, torchmetrics
    import transformers
    from lightning.pytorch.utilities import rank_zero_only
    import main_only

    @hydra.main(config_path=None, version_base=None)
    def main(config):
        at_import = rank_zero_only.rank, torchmetrics.utilities.prints.rank_zero_only.rank
        state = accelerate.PartialState(cpu=True)
        data = datasets.Dataset.from_dict({"x": [1, 2]}).map(lambda row: {"y": row["x"] * 2})
        same = {
            "ranks": [*at_import, main_only.IS_MAIN, state.process_index, state.num_processes],
            "work": [data.to_list(), config.lr, transformers.Trainer.__name__],
            "variables": sorted(os.environ),
            "threads": [thread.name for thread in threading.enumerate()],
            "signals": [str(signal.getsignal(n))[:20] for n in signal.valid_signals()],
            "filters": sorted(map(str, warnings.filters)),
            "loggers": [str(logging.getLogger(n).handlers) for n in ("transformers", "lightning")],
        }
        own = [torch.rand(1).item(), numpy.random.rand(), random.random()]
        own += [transformers.utils.hub.SESSION_ID, multiprocess.current_process().authkey.hex()]
        wanted = {"accelerate", "datasets", "hydra", "lightning", "transformers.trainer"}
        with open(f"rank-{state.process_index}.json", "w") as file:
            json.dump([same, own, len(before & {*wanted, "main_only"})], file)

    main()
"""


def test_frameworks_are_preloaded_and_ranks_observe_the_same():
    main_only = "from lightning.pytorch.utilities import rank_zero_only as r\nIS_MAIN = r.rank == 0"
    install(main_only=main_only)
    script = write("t.py", FRAMEWORKS)

    def observe(preload):
        succeeded(ddplaunch(TWO, preload, script, "+lr=3", env=SITE))
        first, second = (json.loads(take(f"rank-{n}.json")) for n in (0, 1))
        assert all(a != b for a, b in zip(first[1], second[1], strict=True))
        return first[2], first[0], second[0]

    count, *plain = observe("--preload=none")  # first, since matplotlib may have a cache to write
    assert (count, plain[1]["ranks"]) == (0, [1, 1, False, 1, 2])
    assert observe("--preload=auto") == (5, *plain)


DRIVER = """
    static int started;
    int cuInit(unsigned flags) { started = 1; return 0; }
    int cuDeviceGetCount(int *count) { *count = 2; return started ? 0 : 3; }
"""


@needs_cc
def test_preloader_that_has_started_cuda_is_replaced_before_any_rank_is_forked():
    write("driver.c", DRIVER)
    write("kernels.c", "int cuInit(); __attribute__((constructor)) void begin(void) { cuInit(0); }")
    build = ["cc", "-shared", "-fPIC", "-o"]
    succeeded(run(*build, "libcuda.so.1", "-Wl,-soname,libcuda.so.1", "driver.c"))
    succeeded(run(*build, "kernels.so", "kernels.c", "libcuda.so.1", "-Wl,-rpath,$ORIGIN"))
    install(
        loads_driver="import ctypes\ndriver = ctypes.CDLL('./libcuda.so.1')",
        in_c="import ctypes\nctypes.CDLL('./kernels.so')",
        by_torch="torch.cuda.set_device(0)",
    )
    script = """
        import sys
        before = set(sys.modules)
        import ctypes, torch, loads_driver
        import in_c, by_torch
        print(sorted(before & {"loads_driver", "in_c", "by_torch"}))
    """
    env = fake_gpus("0,1")
    env["PYTHONPATH"] = f"{env['PYTHONPATH']}:site-packages"
    result = succeeded(ddplaunch(TWO, write("t.py", script), env=env))
    assert result.out == "['loads_driver']\n" * 2
    assert reasons(plan_of(TWO, "t.py", env=env))["in_c"] == "in_c starts CUDA"


@needs_cc
def test_native_destructors_of_a_preloaded_library_run_in_each_rank():
    write("lib.c", '#include <stdio.h>\n__attribute__((destructor)) void f(void) { puts("end"); }')
    succeeded(run("cc", "-shared", "-fPIC", "-o", "lib.so", "lib.c"))
    install(native="import ctypes\nctypes.CDLL('./lib.so')")
    script = write("t.py", "import sys\nb = 'native' in sys.modules\nimport native\nprint(b)")
    assert sorted(ddplaunch(TWO, script, env=SITE).out.split()) == ["True", "True", "end", "end"]


def test_restarts_see_their_own_attempt_and_files_and_survive_the_preloader():
    install(
        attempt="number = os.environ['TORCHELASTIC_RESTART_COUNT']",
        configured="text = open('config').read() + '!' * os.path.exists('saved')",
    )
    write("config", "old")
    script = """
        import sys
        preloaded = "configured" in sys.modules
        import os, attempt, configured
        print(attempt.number, configured.text, preloaded)
        if attempt.number == "1":
            open("config", "w").write("newer")
        if attempt.number == "2":
            os.kill(os.getppid(), 9)
        if attempt.number == "3":
            open("saved", "w").close()
        sys.exit(attempt.number != "4")
    """
    result = succeeded(ddplaunch("--max-restarts=4", write("t.py", script), env=SITE))
    assert result.out == "0 old True\n1 old True\n2 newer False\n3 newer True\n4 newer! False\n"


def test_named_modules_replace_the_scan_but_not_the_observation():
    install(first="", second="", ranked="RANK = os.environ['RANK']")
    write("mine.py", "")
    script = """
        import sys
        print(sorted({"first", "second", "mine", "ranked"} & set(sys.modules)))
        import first, second, mine, ranked
    """
    result = ddplaunch("--preload=second,mine,ranked", write("t.py", script), env=SITE)
    assert succeeded(result).out == "['mine', 'second']\n"
    assert "warning: ranked is not preloaded: ranked reads RANK at ranked.py:2." in result.err
    table = succeeded(ddplaunch("--dry-run", "--preload=none", "t.py", env=SITE)).out
    assert ["not_preloaded", "second", "--preload=none"] in map(str.split, table.splitlines())
    idle = ddplaunch("--preload=first", "--no-python", "true", env=SITE)
    assert "--preload has no effect on spawned ranks (--no-python)" in idle.err
    misspelt = ddplaunch("--preload=frist", "t.py", env=SITE)
    assert (misspelt.status, misspelt.err.count("\n")) == (2, 1)
    assert "--preload names 'frist'" in misspelt.err


def test_library_that_is_left_may_decide_which_one_the_next_import_finds():
    install(chooser="sys.path.insert(0, 'for-' + os.environ['RANK'])", chosen="print('installed')")
    write("for-0/chosen.py", "print('chosen')")
    write("app/__main__.py", "import chooser, chosen")
    assert succeeded(ddplaunch("-m", "app", env=SITE)).out == "chosen\n"


def test_ranks_are_spawned_if_torch_itself_starts_cuda_on_import():
    env = {**fake_gpus("0"), "FAKE_CUDA_STARTS_ON_IMPORT": 1, "FAKE_CUDA_RUINED": 1}
    script = "import torch\ntorch.cuda.set_device(0)\ntorch.distributed.init_process_group()"
    result = succeeded(ddplaunch(write("t.py", script), env=env))
    assert "ranks are spawned, not forked: importing torch starts CUDA" in result.err


def test_library_sees_the_terminal_and_a_broken_one_fails_in_its_rank():
    install(colours="on = sys.stdout.isatty()", broken="raise ValueError('no good')")
    write("t.py", "import colours\nprint('colours', colours.on)\nimport broken")
    result = run("script", "-qec", "ddplaunch --preload=colours,broken t.py", os.devnull, env=SITE)
    assert (result.status, "colours True" in result.out) == (1, True)
    assert "raised ValueError: no good" in result.out


def test_signal_during_a_slow_import_leaves_no_process():
    os.mkfifo("fifo")
    install(slow="open('fifo').read()")
    launch = Running(["ddplaunch", write("t.py", "import slow")], SITE)
    with open("fifo", "w"):  # which returns once the import has opened it
        launch.process.terminate()
        assert launch.finish().status == 143
