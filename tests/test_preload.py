"""What is imported before the fork, and that a rank cannot tell."""

import json
import os
import shutil
import textwrap
from pathlib import Path

import pytest
from support.gpus import standin
from support.processes import Running, ddplaunch, run, succeeded, write

from ddplaunch.detect.preload_list import PACKAGES
from ddplaunch.detect.torch_facts import torch_version

pytestmark = pytest.mark.local

TWO = "--nproc-per-node=2"
SITE = {"PYTHONPATH": "site-packages"}
BEFORE = "import sys\nbefore = set(sys.modules)\n"
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


def install(**libraries):
    for name, source in libraries.items():
        write(f"site-packages/{name}.py", "import os, sys\n" + textwrap.dedent(source))


def plan_of(*words, **how):
    return json.loads(succeeded(ddplaunch("--dry-run", "--json", *words, **how)).out)


def reasons(plan):
    return dict(line.split(": ", 1) for line in plan["not_preloaded"]["reason"].splitlines())


LISTED = f"""
    import sys
    before = set(sys.modules)
    import json, logging, os, random, signal, threading, warnings
    import {", ".join(PACKAGES)}
    import PIL.Image, safetensors.torch, tqdm.auto
    from lightning.pytorch.utilities import rank_zero_only
    from transformers import AutoTokenizer, Trainer
    from trl import SFTTrainer
    wanted = {{*{list(PACKAGES)}, "transformers.trainer"}}
"""
OBSERVE = """
    import main_only, multiprocess
    @hydra.main(config_path=None, version_base=None)
    def main(config):
        at_import = rank_zero_only.rank, torchmetrics.utilities.prints.rank_zero_only.rank
        state = accelerate.PartialState(cpu=True)
        data = datasets.Dataset.from_dict({"x": [1, 2]}).map(lambda row: {"y": row["x"] * 2})
        same = {
            "ranks": [*at_import, main_only.IS_MAIN, state.process_index, state.num_processes],
            "work": [data.to_list(), config.lr, pandas.Series([1, 2]).sum().item()],
            "process": psutil.Process().pid == os.getpid(),
            "variables": sorted(os.environ),
            "threads": [thread.name for thread in threading.enumerate()],
            "signals": [str(signal.getsignal(n))[:20] for n in signal.valid_signals()],
            "filters": sorted(map(str, warnings.filters)),
            "loggers": [str(logging.getLogger(n).handlers) for n in ("transformers", "lightning")],
        }
        own = [torch.rand(1).item(), numpy.random.rand(), random.random()]
        own += [transformers.utils.hub.SESSION_ID, multiprocess.current_process().authkey.hex()]
        with open(f"rank-{state.process_index}.json", "w") as file:
            json.dump([same, own, sorted(wanted - before)], file)
    main()
"""


@pytest.mark.full
def test_every_listed_package_is_preloaded_and_ranks_observe_the_same_as_if_spawned():
    main_only = "from lightning.pytorch.utilities import rank_zero_only as r\nIS_MAIN = r.rank == 0"
    install(main_only=main_only)
    script = write("t.py", LISTED + OBSERVE)

    def observe(start):
        result = succeeded(ddplaunch(TWO, "--quiet", start, script, "+lr=3", env=SITE))
        assert "ddplaunch" not in result.err
        first, second = (json.loads(Path(f"rank-{n}.json").read_text()) for n in (0, 1))
        assert all(a != b for a, b in zip(first[1], second[1], strict=True))
        return first[2], first[0], second[0]

    not_preloaded, *spawned = observe("--start=spawn")
    assert (len(not_preloaded), spawned[1]["ranks"]) == (len(PACKAGES) + 1, [1, 1, False, 1, 2])
    assert observe("--start=auto") == ([], *spawned)


def test_rank_holds_no_installed_package_that_its_script_has_not_asked_for():
    script = """
        import sys
        print(*sorted({name.split(".")[0] for name in sys.modules} - sys.stdlib_module_names))
    """
    ours, plain = (
        succeeded(run(launcher, write("t.py", script))) for launcher in ("ddplaunch", "python")
    )
    assert set(ours.out.split()) - set(plain.out.split()) == {"ddplaunch"}


def test_named_package_prints_handles_signals_and_ends_in_each_rank():
    source = """
        import atexit, signal, warnings
        print("hello")
        warnings.warn("old", FutureWarning, 2)
        signal.signal(signal.SIGUSR2, lambda *_: print("handled"))
        os.environ["SET_ON_IMPORT"] = "yes"
        class Last:
            def __del__(self, write=os.write): write(1, b"finalised\\n")
        last = Last()
        atexit.register(print, "bye")
    """
    install(named=source, second="seen = os.environ['SET_ON_IMPORT']")
    body = "import named, second, os, signal, torch\nsignal.raise_signal(signal.SIGUSR2)\n"
    write(
        "t.py", f"{BEFORE}{body}print(second.seen, os.environ['SET_ON_IMPORT'], 'named' in before)"
    )
    result = succeeded(ddplaunch(TWO, "--quiet", "--preload=second,named", "t.py", env=SITE))
    lines = ["hello", "handled", "yes yes True", "bye", "finalised"]
    assert sorted(result.out.splitlines()) == sorted(lines * 2)
    assert result.err.count("t.py:3: FutureWarning: old") == 2


@pytest.mark.full
@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("os.environ['RANK']", "raises KeyError"),
        ("import project", "would load the project's own project"),
        ("import torch; torch.manual_seed(0)", "uses a global random generator"),
        (
            "import threading, time\n"
            "threading.Thread(target=time.sleep, args=[600], daemon=True).start()",
            "starts a thread",
        ),
    ],
    ids=["rank", "project", "seed", "thread"],
)
def test_import_that_spoils_the_preloader_is_left_to_the_ranks_with_all_after_it(source, why):
    install(first="", spoils=source, last="")
    write("project.py", "open('ran', 'a').write('x')")
    names = "import torch, first, spoils, last\n"
    write("t.py", f"{BEFORE}{names}print(sorted(before & {{'torch', 'first', 'spoils', 'last'}}))")
    result = succeeded(ddplaunch("--preload=first,spoils,last", "t.py", env=SITE))
    assert result.out == "['first', 'torch']\n"
    assert f"warning: spoils is not preloaded: importing spoils {why}." in result.err
    assert not Path("ran").exists() or Path("ran").read_text() == "x"


def test_ranks_own_variable_loses_or_wins_against_an_import_as_in_a_fresh_process():
    install(sets="os.environ['ROLE_NAME'] = 'set'\nos.environ.setdefault('RANK', '7')")
    write("t.py", "import os, sets, torch\nprint(os.environ['ROLE_NAME'], os.environ['RANK'])")
    assert succeeded(ddplaunch("--preload=sets", "t.py", env=SITE)).out == "set 0\n"


def test_named_module_is_preloaded_from_anywhere_unless_the_script_prepares_for_it():
    install(late="", configured="mode = os.environ.get('MODE')")
    write("mine.py", "")
    script = """
        import os
        def main():
            import torch, late, mine
            os.environ["MO" + "DE"] = "set"
            import configured
            print(sorted(before & {"torch", "late", "mine", "configured"}), configured.mode)
        main()
    """
    write("t.py", BEFORE + textwrap.dedent(script))
    result = succeeded(ddplaunch("--preload=late,mine,configured", "t.py", env=SITE))
    assert result.out == "['late', 'mine', 'torch'] set\n"
    assert "configured is not preloaded: the script changes the path or variables at" in result.err
    idle = ddplaunch("--preload=late", "--no-python", "true", env=SITE)
    assert "ranks are spawned, so nothing is preloaded: --no-python" in idle.err
    misspelt = ddplaunch("--preload=ltae", "t.py", env=SITE)
    assert (misspelt.status, misspelt.err.count("\n")) == (2, 1)
    assert "--preload names 'ltae'" in misspelt.err


def test_named_modules_keep_the_scripts_order():
    install(sets="os.environ['MODE'] = 'set'", reads="mode = os.environ.get('MODE')")
    write("t.py", "import torch\nprint(end='')\nimport sets, reads\nprint(reads.mode)")
    assert succeeded(ddplaunch("--preload=reads,sets", "t.py", env=SITE)).out == "set\n"


def test_projects_module_on_pythonpath_runs_in_each_rank_even_if_torch_imports_it():
    write("lib/tqdm/__init__.py", "import os\nRANK = os.environ.get('RANK')\ntqdm = None")
    write("t.py", "import torch, tqdm\nprint(tqdm.RANK)")
    result = succeeded(ddplaunch(TWO, "t.py", env={"PYTHONPATH": "lib"}))
    assert sorted(result.out.split()) == ["0", "1"]


def test_preload_none_leaves_torch_alone():
    plan = plan_of("--preload=none", write("t.py", "import yaml, torch, pandas"))
    assert (plan["preload"]["value"], reasons(plan)) == (
        ["torch"],
        {"later imports": "--preload=none"},
    )


def test_untested_release_of_a_listed_package_is_not_preloaded():
    write("site-packages/yaml.py", "")
    write("site-packages/PyYAML-99.0.dist-info/METADATA", "Name: PyYAML\nVersion: 99.0")
    start = plan_of(write("t.py", "import yaml, torch"), env=SITE)["start"]
    assert start == {
        "value": "spawn",
        "reason": "yaml, imported at t.py:1, is tested in version 6, not 99.0",
    }


@pytest.mark.full
def test_what_the_scan_cannot_see_gets_a_warning():
    install(prepares="os.environ['TORCHDYNAMO_DISABLE'] = '1'\nsys.path.insert(0, 'vendor')")
    write("vendor/sympy.py", "")
    write("t.py", "import torch, prepares\ntorch.optim.SGD")
    result = succeeded(ddplaunch(TWO, "t.py", env=SITE))
    assert result.err.count("set TORCHDYNAMO_DISABLE after torch was preloaded") == 1
    assert result.err.count("sympy was preloaded, so that in vendor is not used") == 1


@pytest.mark.standin
def test_preloader_that_has_started_cuda_is_replaced_before_any_rank_is_forked():
    env = standin(**SITE)
    write("kernels.c", "int cuInit(); __attribute__((constructor)) void begin(void) { cuInit(0); }")
    succeeded(run("cc", "-shared", "-fPIC", "-o", "kernels.so", "kernels.c"))
    install(
        loads_driver="import ctypes\ndriver = ctypes.CDLL('libcuda.so.1')",
        in_c="import ctypes\nctypes.CDLL('./kernels.so')",
        by_torch="import torch; torch.cuda.set_device(0)",
    )
    script = """
        import sys
        before = set(sys.modules)
        import ctypes, torch, loads_driver
        import in_c, by_torch
        print(sorted(before & {"loads_driver", "in_c", "by_torch"}))
    """
    named = "--preload=loads_driver,in_c,by_torch"
    result = succeeded(ddplaunch(TWO, named, write("t.py", script), env=env))
    assert result.out == "['loads_driver']\n" * 2
    assert "importing in_c starts CUDA" in result.err
    plan = plan_of(TWO, "--preload=by_torch", write("t.py", "import torch, by_torch"), env=env)
    assert reasons(plan) == {"by_torch": "importing by_torch starts CUDA"}


@needs_cc
def test_native_destructors_of_a_preloaded_library_run_in_each_rank():
    write("lib.c", '#include <stdio.h>\n__attribute__((destructor)) void f(void) { puts("end"); }')
    succeeded(run("cc", "-shared", "-fPIC", "-o", "lib.so", "lib.c"))
    install(native="import ctypes\nctypes.CDLL('./lib.so')")
    script = write("t.py", "import sys\nb = 'native' in sys.modules\nimport native\nprint(b)")
    result = ddplaunch(TWO, "--preload=native", script, env=SITE)
    assert sorted(result.out.split()) == ["True", "True", "end", "end"]


@pytest.mark.standin
def test_ranks_are_spawned_if_torch_itself_starts_cuda_on_import():
    write("site-packages/plugin-1.dist-info/METADATA", "Name: plugin\nVersion: 1")
    write("site-packages/plugin-1.dist-info/entry_points.txt", "[torch.backends]\nit = plugin:load")
    install(plugin="import ctypes\ndef load(): ctypes.CDLL('libcuda.so.1').cuInit(0)")
    if torch_version().startswith("2.4."):
        pytest.skip("this torch loads no plug-ins")
    env = standin("0", **SITE)
    script = "import torch\ntorch.cuda.set_device(0)\ntorch.distributed.init_process_group()"
    result = succeeded(ddplaunch(write("t.py", script), env=env))
    assert "ranks are spawned, so nothing is preloaded: importing torch starts CUDA" in result.err


@pytest.mark.full
def test_broken_package_fails_in_its_rank():
    install(broken="raise ValueError('no good')")
    result = ddplaunch("--preload=broken", write("t.py", "import torch, broken"), env=SITE)
    assert (result.status, "raised ValueError: no good" in result.err) == (1, True)


def test_signal_during_a_slow_import_leaves_no_process():
    os.mkfifo("fifo")
    install(slow="open('fifo').read()")
    launch = Running(["ddplaunch", "--preload=slow", write("t.py", "import slow")], SITE)
    with open("fifo", "w"):  # which returns once the import has opened it
        launch.process.terminate()
        assert launch.finish().status == 143
