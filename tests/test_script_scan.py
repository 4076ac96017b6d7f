"""What the scan makes of a script, as a dry run shows it."""

import itertools
import json
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.processes import ddplaunch, succeeded, write

from ddplaunch.base.options import Startup
from ddplaunch.detect.entry import Entry
from ddplaunch.detect.script import scan
from ddplaunch.detect.top_imports import find_top_imports
from ddplaunch.plan.start import plan_start

pytestmark = pytest.mark.local


def plan_of(*words, **how):
    return json.loads(succeeded(ddplaunch("--dry-run", "--json", *words, **how)).out)


@pytest.mark.parametrize(
    ("script", "group", "reason"),
    [
        ("import torch  # init_process_group", "ours", "the script starts none"),
        (
            "import wandb, ddplaunch\nwandb.init(); ddplaunch.recv()",
            "ours",
            "the script starts none",
        ),
        ("from transformers import AutoModel\nAutoModel()", "ours", "the script starts none"),
        ("def broken(:", "ours", "the script starts none"),
        ("from transformers import Trainer\nTrainer()", "script", "transformers.Trainer at t.py:2"),
        ("from ddplaunch import init as go\ngo()", "script", "ddplaunch.init at t.py:2"),
        ("import lightning.pytorch as pl", "script", "lightning at t.py:1"),
        ("def main():\n    from lib import train", "script", "init_process_group at setup.py:2"),
        (
            "\ufeffimport torch\r\ntorch.distributed.init_device_mesh()",
            "script",
            "init_device_mesh at t.py:2",
        ),
    ],
)
def test_who_starts_the_group(script, group, reason):
    write("lib/__init__.py", "open('ran', 'w')")
    write("lib/train.py", "from .utils import setup")
    write("lib/utils/setup.py", "import torch.distributed as dist\ndist.init_process_group()")
    assert plan_of("--start=spawn", write("t.py", script))["group"] == {
        "value": group,
        "reason": reason,
    }
    assert not list(write("t.py", "").parent.glob("ran"))


@pytest.mark.parametrize(
    ("script", "start", "preload"),
    [
        ("import os, torch\nos.environ['MASTER_PORT'] = '1'", "fork", ["os", "torch"]),
        ("import torch\ntorch.optim.AdamW", "fork", ["torch", "torch._dynamo"]),
        ("import re, yaml, torch\nre.compile('')", "fork", ["re", "yaml", "torch"]),
        ("import ddplaunch\nctx = ddplaunch.init()", "fork", ["torch"]),
        ("from ddplaunch import init", "fork", ["torch"]),
        ("import torch, hypothesis, yaml", "fork", ["torch"]),
        (
            "import os, torch\nos.environ.update(TORCH_LOGS='+all')\ntorch.optim",
            "fork",
            ["os", "torch"],
        ),
        ("import os, torch\nos.environ[name] = '1'\ntorch.optim", "fork", ["os", "torch"]),
        ("import sys, torch\nsys.path.insert(0, '.')\ntorch.optim", "fork", ["torch"]),
        ("import os\nos.environ['ANY'] = '1'\nimport torch", "spawn", []),
        ("import sys\nsys.path += ['.']\nimport torch", "spawn", []),
        ("from dotenv import load_dotenv\nload_dotenv()\nimport torch", "spawn", []),
        ("import hypothesis, torch", "spawn", []),
        ("import yaml", "spawn", []),
    ],
)
def test_how_ranks_start(script, start, preload):
    entry = Entry("script", str(write("t.py", script)))
    imports = plan_start(Startup(), entry, scan(entry), {}).preload.imports
    assert ("fork" if imports else "spawn", [each.module for each in imports]) == (start, preload)


def test_dry_run_says_why_ranks_are_spawned():
    plan = plan_of(write("t.py", "import sys\nsys.path.insert(0, '.')\nimport torch"))
    assert plan["start"] == {"value": "spawn", "reason": "t.py:2 may affect later imports"}


def test_project_module_is_found_on_pythonpath_and_behind_dash_m():
    write("src/app/__init__.py", "")
    write("src/app/__main__.py", "from . import run")
    write("src/app/run.py", "import accelerate")
    assert (
        plan_of("--start=spawn", "-m", "app", env={"PYTHONPATH": "src"})["group"]["reason"]
        == "accelerate at run.py:1"
    )


def test_profiler_makes_ranks_spawn():
    plan = plan_of(write("t.py", "import torch"), env={"NSYS_PROFILING_SESSION_ID": 1})
    assert plan["start"]["value"] == "spawn"


def test_dry_run_marks_what_only_the_rendezvous_can_know():
    write("t.py", "open('ran', 'w')")
    alone = plan_of("--nproc_per_node", "2", "t.py", env={"CUDA_VISIBLE_DEVICES": "4,5,6"})
    assert alone["devices"] == {"value": ["cuda:0", "cuda:1"], "reason": "3 GPUs are visible"}
    assert (alone["world_size"]["value"], alone["backend"]["value"]) == (2, "nccl")
    table = succeeded(ddplaunch("--dry-run", "--nnodes=2", "--master-addr=localhost", "t.py")).out
    assert ["interface", "?", "the", "rendezvous", "decides"] in map(str.split, table.splitlines())


@pytest.mark.parametrize(
    ("before", "is_preloaded"),
    [
        ('"""Doc."""\nimport os, logging\nlog = logging.getLogger(__name__)', True),
        ("import os\nRANK = int(os.environ.get('RANK', 0))", False),
        ("import os\nos.environ['A'] = '1'\nos.environ.update(B='2')", False),
        ("from dataclasses import dataclass\n@dataclass\nclass A:\n  def f(self): print()", True),
        ("try:\n  import absent\nexcept ImportError:\n  absent = None", True),
        ("from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n  import absent", True),
        ("import definitions", True),
        ("import effects", False),
        ("import absent", False),
        ("import sys\nsys.path.insert(0, 'vendor')", False),
        ("import os\nos.environ[NAME] = '1'", False),
        ("import os\nos.environ.update(settings)", False),
        ("import torch\ntorch.nn.Linear = None", False),
        pytest.param("x = " + "+".join("1" * 2000), False, id="deep"),
        ("import random\nrandom.seed(0)", False),
        ("@register\ndef f(): pass", False),
        ("def f(x=setup()): pass", False),
        ("class A:\n  x = setup()", False),
        ("if flag:\n  import pytest", False),
        ("try:\n  import absent\nexcept ImportError:\n  setup()", False),
    ],
)
def test_import_is_preloaded_only_if_nothing_before_it_has_an_effect(before, is_preloaded):
    write("definitions.py", "def f(): print()\nif __name__ == '__main__': f()")
    write("effects.py", "print()")
    top = find_top_imports(Entry("script", str(write("t.py", f"{before}\nimport yaml"))))
    assert ("yaml" in [each.module for each in top.imports]) == is_preloaded
    assert bool(top.ended_by) != is_preloaded


def test_imports_are_found_in_the_order_in_which_they_will_run():
    write("app/__init__.py", "import yaml")
    write("app/data.py", "from tqdm import tqdm\ndef f():\n  import hypothesis")
    write(
        "app/train.py",
        "from . import data\nif __name__ == '__main__':\n  import psutil as p\n  p.Process",
    )
    found = find_top_imports(Entry("module", "app.train")).imports
    assert [(each.module, *each.members) for each in found] == [
        ("yaml",),
        ("tqdm", "tqdm"),
        ("psutil",),
    ]


_STATEMENTS = (
    "import yaml",
    "import psutil",
    "x = 1",
    "def f(): g()",
    "g()",
    "a.b = 1",
    "import pytest",
)


@given(st.lists(st.sampled_from(_STATEMENTS), max_size=8))
def test_exactly_the_imports_before_the_first_effect_are_preloaded(lines):
    path = write(f"t{uuid.uuid4().hex}.py", "\n".join(lines))
    quiet = itertools.takewhile(lambda line: line not in _STATEMENTS[-3:], lines)
    found = find_top_imports(Entry("script", str(path))).imports
    assert [f"import {each.module}" for each in found] == [n for n in quiet if "import" in n]
