"""Parse a file and resolve the names in its syntax tree, for the scans of a script."""

import ast
import functools
import os
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path

from ddplaunch.base.debug import debug

# The budget is in bytes and not in seconds, so that every node reaches the same answer.
BUDGET_BYTES = 1_500_000
MAX_IMPORT_DEPTH = 20
_STANDARD = (os.path.dirname(os.__file__) + os.sep, os.path.join(sys.base_exec_prefix, "lib", ""))
_PATHS = ("sys.path", "sys.meta_path", "sys.path_hooks")
_READS = ("get", "copy", "items", "keys", "values", "index", "count")
ANYTHING = "*"

Aliases = dict[str, str]  # a name that an import has bound, and the dotted name that it stands for


@functools.cache
def parse(path: str) -> ast.Module | None:
    """Parse a file, or return None if it cannot run. Python says why when it tries."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(Path(path).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError) as error:
        debug(f"cannot scan {path}: {error!r}")
        return None


def is_installed(spec: ModuleSpec) -> bool:
    """Tell whether a module is installed. An editable install counts as somebody's project."""
    place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    return place in ("built-in", "frozen") or place.startswith(_STANDARD) or "-packages/" in place


def in_source_order(tree: ast.AST) -> Iterator[ast.AST]:
    pending = [tree]
    while pending:
        node = pending.pop()
        yield node
        pending += reversed(list(ast.iter_child_nodes(node)))


def dotted(node: ast.AST, aliases: Aliases) -> str:
    """Return the dotted name that an expression stands for, with "?" for an unknown start."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    root = aliases.get(node.id, node.id) if isinstance(node, ast.Name) else "?"
    return ".".join([root, *reversed(parts)])


def imported_from(node: ast.ImportFrom, package: str) -> str:
    """Return the absolute name of the module in a `from` import."""
    parents = package.split(".")
    base = parents[: len(parents) - node.level + 1] if node.level else []
    return ".".join([*base, node.module] if node.module else base)


def imported(node: ast.Import | ast.ImportFrom, package: str, aliases: Aliases) -> list[str]:
    """Return the dotted names that a statement imports, and add those it binds to `aliases`."""
    base = imported_from(node, package) if isinstance(node, ast.ImportFrom) else None
    names = [alias.name if base is None else f"{base}.{alias.name}" for alias in node.names]
    for alias, name in zip(node.names, names, strict=True):
        if alias.asname or base is not None:
            aliases[alias.asname or alias.name] = name
        else:
            aliases[name.partition(".")[0]] = name.partition(".")[0]
    return names


def changed_by(node: ast.AST, aliases: Aliases) -> list[str]:
    """Name the variables that `node` sets. ANYTHING stands for the path, or a computed name."""
    names: list[ast.expr | None]
    if isinstance(node, ast.Call):
        called = dotted(node.func, aliases)
        owner, _, method = called.rpartition(".")
        if method in _READS:
            return []
        if owner in _PATHS or method in ("addsitedir", "load_dotenv"):
            return [ANYTHING]
        if owner != "os.environ" and called not in ("os.putenv", "os.unsetenv"):
            return []
        first = node.args[:1]
        names = list(first[0].keys if first and isinstance(first[0], ast.Dict) else first)
        names += [ast.Constant(keyword.arg or ANYTHING) for keyword in node.keywords]
    elif isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
        changed = dotted(node.value if isinstance(node, ast.Subscript) else node, aliases)
        if changed not in ("os.environ", *_PATHS):
            return []
        names = [
            node.slice if isinstance(node, ast.Subscript) and changed == "os.environ" else None
        ]
    else:
        return []
    return [str(name.value) if isinstance(name, ast.Constant) else ANYTHING for name in names]
