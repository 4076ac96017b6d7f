"""Imports point one way, and only the user's process loads torch."""

import ast

import pytest
from support.processes import ROOT

PACKAGE = ROOT / "ddplaunch"
LEAVES = {"errors", "processes", "options", "parsing", "ranges"}
BELOW = {
    "cli": ["agent", "jobfile"],
    "agent": ["meet", "requeue"],
    "jobfile": ["detect"],
    "worker": ["rank"],
    "rank": ["meet", "requeue"],
    "meet": ["plan"],
    "plan": ["detect"],
    "requeue": ["detect"],
    "spawning": ["plan"],
}


def reachable(layer):
    return {layer, *LEAVES}.union(*map(reachable, BELOW.get(layer, [])))


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    "layer", sorted(path.stem for path in PACKAGE.glob("[!_]*") if path.suffix in ("", ".py"))
)
def test_layer_imports_only_what_is_below_it(layer):
    files = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    names = [name.split(".") for file in files for name in imported(file)]
    assert files
    ours = {name[1] for name in names if name[0] == "ddplaunch" and name[1:]}
    assert ours - {"__version__"} <= reachable(layer)
    assert layer in ("rank", "worker") or "torch" not in {name[0] for name in names}
