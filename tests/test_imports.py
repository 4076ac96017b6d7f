"""Imports point one way, only the user's process loads torch, and one package knows Slurm."""

import ast
import graphlib
import re

import pytest
from support.processes import ROOT

PACKAGE = ROOT / "ddplaunch"
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
}
# Each may import from its own line and from those below it.
LAYERS = [
    "cli spawning doctor __main__",
    "history",
    "launch jobfile",
    "agent shell remote",
    "worker lead finish",
    "frameworks",
    "rank",
    "rendezvous console control siblings signals",
    "protocol preloading stacks long_lines sink",
    "plan runs",
    "schedulers",
    "detect options",
    "debug errors own_path parsing process_tree processes ranges threads wire",
]
DEPTH = {name: depth for depth, line in enumerate(LAYERS) for name in line.split()}
RUN_IN_RANKS = ("frameworks", "rank", "worker", "doctor.checks", "doctor.traffic", "spawning.call")
# Job files and their history are Slurm's by nature, as is the id that `ddplaunch stacks` takes.
KNOW_SLURM = ("schedulers.slurm", "jobfile", "history", "cli.sbatch")


def nodes(module):
    return ast.walk(ast.parse(FILES[module].read_text()))


def imported(module):
    for node in nodes(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


def ours(module):
    return {name for name in imported(module) if name.startswith("ddplaunch.")}


def among(module, names):
    return f"{module}.".startswith(tuple(f"ddplaunch.{name}." for name in names))


def texts(module):
    return [n.value for n in nodes(module) if isinstance(n, ast.Constant) and type(n.value) is str]


@pytest.mark.parametrize("layer", DEPTH)
def test_layer_imports_only_what_is_below_it(layer):
    modules = [module for module in FILES if among(module, [layer])]
    upward = [(m, n) for m in modules for n in ours(m) if DEPTH[n.split(".")[1]] < DEPTH[layer]]
    assert modules
    assert not upward


def test_every_module_has_a_layer_and_none_is_in_a_cycle():
    assert {module.split(".")[1] for module in FILES if "." in module} == set(DEPTH)
    assert list(graphlib.TopologicalSorter({m: ours(m) for m in FILES}).static_order())


def test_no_module_is_reached_through_a_string():
    lookup = re.compile(r"sys\.modules(\.get\(|\[)\"ddplaunch")
    assert not [module for module, path in FILES.items() if lookup.search(path.read_text())]


def test_only_what_runs_in_a_rank_imports_torch():
    users = [m for m in FILES if any(name.split(".")[0] == "torch" for name in imported(m))]
    assert users
    assert not [module for module in users if not among(module, RUN_IN_RANKS)]


def test_slurm_is_reached_only_through_the_scheduler_interface():
    importers = {m for m in FILES if any(among(name, KNOW_SLURM[:1]) for name in ours(m))}
    assert {m for m in importers if not among(m, KNOW_SLURM)} == {
        "ddplaunch.schedulers",
        "ddplaunch.cli.stacks",
    }
    slurms = re.compile(r"\b(SLURMD?|SRUN|SBATCH)_\w*|^(srun|scontrol|scancel|squeue|sacct)$")
    found = {
        (module, text)
        for module in FILES
        for text in texts(module)
        if not among(module, ["schedulers.slurm"]) and slurms.search(text)
    }
    assert found == {
        ("ddplaunch.detect.script", "SLURM_PROCID"),  # sought in the user's script
        ("ddplaunch.history.start_warnings", "scontrol"),  # sought on PATH
    }
