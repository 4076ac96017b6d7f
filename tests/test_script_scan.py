"""What the scan makes of a script, as a dry run shows it."""

import json

import pytest
from support.processes import ddplaunch, succeeded, write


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
    assert plan_of(write("t.py", script))["group"] == {"value": group, "reason": reason}
    assert not list(write("t.py", "").parent.glob("ran"))


@pytest.mark.parametrize(
    ("script", "start", "preload"),
    [
        ("import os, torch\nos.environ['MASTER_PORT'] = '1'", "fork", ["torch"]),
        ("import torch\ntorch.optim.AdamW", "fork", ["torch", "torch._dynamo"]),
        ("import re, torch\nre.compile('')", "fork", ["torch"]),
        ("import os\nos.environ['ANY'] = '1'\nimport torch", "spawn", []),
        ("from dotenv import load_dotenv\nload_dotenv()\nimport torch", "spawn", []),
        ("import torch\nfrom os import environ\nenviron.update(TORCH_LOGS='+all')", "spawn", []),
    ],
)
def test_how_ranks_start(script, start, preload):
    plan = plan_of(write("t.py", script))
    assert (plan["start"]["value"], plan["preload"]["value"]) == (start, preload)


def test_project_module_is_found_on_pythonpath_and_behind_dash_m():
    write("src/app/__init__.py", "")
    write("src/app/__main__.py", "from . import run")
    write("src/app/run.py", "import accelerate")
    assert (
        plan_of("-m", "app", env={"PYTHONPATH": "src"})["group"]["reason"]
        == "accelerate at run.py:1"
    )


def test_profiler_makes_ranks_spawn():
    plan = plan_of(write("t.py", ""), env={"NSYS_PROFILING_SESSION_ID": 1})
    assert plan["start"]["value"] == "spawn"


def test_dry_run_marks_what_only_the_roll_call_can_know():
    write("t.py", "open('ran', 'w')")
    alone = plan_of("--nproc_per_node", "2", "t.py", env={"CUDA_VISIBLE_DEVICES": "4,5,6"})
    assert alone["devices"] == {"value": ["cuda:0", "cuda:1"], "reason": "3 GPUs are visible"}
    assert (alone["world_size"]["value"], alone["backend"]["value"]) == (2, "nccl")
    table = succeeded(ddplaunch("--dry-run", "--nnodes=2", "--master-addr=localhost", "t.py")).out
    assert ["interface", "?", "the", "roll", "call", "decides"] in map(
        str.split, table.splitlines()
    )
