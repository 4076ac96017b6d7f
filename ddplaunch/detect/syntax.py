"""What the scans of a script share: reading a file's syntax tree, and naming what stands in it."""

import ast
import functools
import os
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path

# In bytes and not in seconds, so that every node reaches the same answer.
BUDGET_BYTES = 1_500_000
MAX_IMPORT_DEPTH = 20
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep

Aliases = dict[str, str]  # a name that an import has bound, and the dotted name that it stands for


@functools.cache
def parse(path: str) -> ast.Module | None:
    """None for a file that cannot run. Python says why in its own words when it tries."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(Path(path).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None


def is_installed(spec: ModuleSpec) -> bool:
    """An editable install is not: it is somebody's project."""
    place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    is_standard = spec.name in sys.stdlib_module_names or place.startswith(_STANDARD_LIBRARY)
    return is_standard or "-packages/" in place


def in_source_order(tree: ast.AST) -> Iterator[ast.AST]:
    pending = [tree]
    while pending:
        node = pending.pop()
        yield node
        pending += reversed(list(ast.iter_child_nodes(node)))


def dotted(node: ast.AST, aliases: Aliases) -> str:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    root = aliases.get(node.id, node.id) if isinstance(node, ast.Name) else "?"
    return ".".join([root, *reversed(parts)])


def imported_from(node: ast.ImportFrom, package: str) -> str:
    parents = package.split(".")
    base = parents[: len(parents) - node.level + 1] if node.level else []
    return ".".join([*base, node.module] if node.module else base)


def imported(node: ast.Import | ast.ImportFrom, package: str, aliases: Aliases) -> list[str]:
    """The dotted names that a statement imports. It adds the names that it binds to `aliases`."""
    base = imported_from(node, package) if isinstance(node, ast.ImportFrom) else None
    names = [alias.name if base is None else f"{base}.{alias.name}" for alias in node.names]
    for alias, name in zip(node.names, names, strict=True):
        if alias.asname or base is not None:
            aliases[alias.asname or alias.name] = name
        else:
            aliases[name.partition(".")[0]] = name.partition(".")[0]
    return names


def variables_set(node: ast.AST, aliases: Aliases) -> list[str] | None:
    """None unless `node` sets variables; else those of their names that are written out."""
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        sets, named = dotted(node.value, aliases) == "os.environ", [node.slice]
    elif isinstance(node, ast.Call):
        called = dotted(node.func, aliases)
        sets = called in ("os.environ.setdefault", "os.environ.update", "os.putenv")
        sets, named = sets or called.endswith("load_dotenv"), node.args[:1]
    else:
        return None
    if not sets:
        return None
    names = [keyword.arg for keyword in getattr(node, "keywords", ()) if keyword.arg]
    parts = (part for tree in named for part in ast.walk(tree))
    return names + [str(part.value) for part in parts if isinstance(part, ast.Constant)]


def package_changed(node: ast.AST, aliases: Aliases) -> str | None:
    """The imported package that `node` assigns into, or calls for the call's effect alone."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        changed: ast.AST = node.value.func
    elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        changed = node.value
    else:
        return None
    while isinstance(changed, ast.Attribute | ast.Subscript):
        changed = changed.value
    name = aliases.get(changed.id) if isinstance(changed, ast.Name) else None
    return name.partition(".")[0] if name else None
