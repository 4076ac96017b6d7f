"""Imports point one way, only the user's process loads torch, and one package knows Slurm."""

import ast
import graphlib
import re

import pytest
from support.processes import ROOT

pytestmark = pytest.mark.unit

PACKAGE = ROOT / "ddplaunch"
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
}
# Each package may import those after it, and `ALSO_NOT` narrows that.
LAYERS = "cli doctor jobs launch agent lead rank comms plan report schedulers detect base".split()
ALSO_NOT = {
    "cli": "rank",
    "doctor": "jobs launch agent lead",
    "jobs": "launch agent lead rank comms plan",
    "launch": "rank",
    "agent": "rank",
    "lead": "rank",
}
RUN_IN_RANKS = ("rank", "doctor.checks")
# Job files and their history are Slurm's by nature, as is the id that `ddplaunch stacks` takes.
KNOW_SLURM = ("schedulers.slurm", "jobs", "cli.sbatch")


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


@pytest.mark.parametrize("layer", LAYERS)
def test_package_imports_only_what_is_below_it_and_says_so(layer):
    allowed = set(LAYERS[LAYERS.index(layer) :]) - set(ALSO_NOT.get(layer, "").split())
    modules = [module for module in FILES if among(module, [layer])]
    assert not [(m, n) for m in modules for n in ours(m) if n.split(".")[1] not in allowed]
    assert "It may import" in FILES[f"ddplaunch.{layer}"].read_text()


def test_every_patch_of_the_users_process_is_in_one_folder():
    patch = re.compile(
        r"signal\.signal\(|atexit\.register|setattr\(|sys\.\w+ = |faulthandler\.|register_\w+\("
        r"|sys\.meta_path\.|in_hidden_thread\(|torch_private\.(wrap|replace)|_CALLBACKS\.append"
    )
    in_rank = [module for module in FILES if among(module, ["rank"])]
    patching = {module for module in in_rank if patch.search(FILES[module].read_text())}
    # The preloader's own handlers and import guard are gone before the script runs.
    before_script = ["rank.start.preload", "rank.start.preloader"]
    assert len(patching) > 5
    assert not [module for module in patching if not among(module, ["rank.hooks", *before_script])]


def test_no_module_is_loose_or_in_a_cycle():
    assert {module.split(".")[1] for module in FILES if "." in module} == {*LAYERS, "__main__"}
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
        ("ddplaunch.jobs.history.start_warnings", "scontrol"),  # sought on PATH
    }
