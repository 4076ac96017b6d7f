"""Why an import is left to the ranks, and what it may do there to the imports after it."""

import ast
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from typing import NamedTuple

from ddplaunch.detect import syntax
from ddplaunch.wire import record
from ddplaunch.worker.known_habits import TRUSTED

EVERYTHING = "*"
_MOVES_IMPORTS = ("os.chdir", "site.addsitedir", "sys.path.", "sys.meta_path.")


@record
class Verdict(NamedTuple):
    why: str
    culprits: Sequence[str] = ()  # the modules that were being imported at a habit
    innocent: Sequence[str] = ()  # those that they imported, which may yet be preloaded
    reads: Sequence[str] = ()  # variables
    sets: Sequence[str] = ()
    changes: Sequence[str] = ()  # other packages; of a trusted one, the names in it


def root(module: str) -> str:
    return module.partition(".")[0]


def is_trusted(module: str) -> bool:
    return root(module) in sys.stdlib_module_names or root(module) in TRUSTED


def effects(culprits: Iterable[ModuleSpec]) -> tuple[set[str], set[str]]:
    """What they set and change, by their source: a rank may get further, or branch otherwise."""
    sets: set[str] = set()
    changes: set[str] = set()
    for spec in culprits:
        aliases: syntax.Aliases = {}
        for node in _run_on_import(syntax.parse(spec.origin or "")):
            if isinstance(node, ast.Import | ast.ImportFrom):
                syntax.imported(node, spec.parent or "", aliases)
            sets.update(syntax.variables_set(node, aliases) or ())
            package = syntax.package_changed(node, aliases)
            if package and not is_trusted(package):
                changes.add(package)
            elif package and isinstance(node, ast.Attribute):
                changes.add(node.attr)
            elif isinstance(node, ast.Call) and syntax.dotted(node.func, aliases).startswith(
                _MOVES_IMPORTS
            ):
                changes.add(EVERYTHING)
    return sets, changes


def _run_on_import(node: ast.AST | None) -> Iterator[ast.AST]:
    pending = [node] if node else []
    while pending:
        if not isinstance(each := pending.pop(), ast.FunctionDef | ast.AsyncFunctionDef):
            yield each
            pending += reversed(list(ast.iter_child_nodes(each)))
