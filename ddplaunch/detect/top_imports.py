"""Find the imports with which a script begins, and which can so be done before the fork.

The statements are followed in the order in which they will run, through the project's modules. An
import may depend on anything before it, so the first line with an effect ends the list. So does
the first package that is not preloaded, since its import may have any effect.
"""

import ast
import os
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ddplaunch.base.wire import record
from ddplaunch.detect import syntax
from ddplaunch.detect.entry import Entry, find_module
from ddplaunch.detect.preload_list import why_not_listed

# These calls and decorators do nothing but return a value.
_PURE = """
    bool dict float frozenset int len list max min object range set sorted str tuple
    classmethod property staticmethod contextlib.contextmanager re.compile logging.getLogger
    os.getcwd pathlib.Path ?.resolve ?.absolute time.time time.monotonic time.perf_counter
    datetime.datetime.now torch.device torch.inference_mode torch.no_grad torch.enable_grad
""".split()
_PURE_MODULES = "abc collections dataclasses enum functools math os.path typing typing_extensions"
_SIMPLE = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Assert, ast.Pass, ast.If)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@record
class Import(NamedTuple):
    """One statement of the form `import module`, or `from module import members`."""

    module: str
    members: Sequence[str] = ()
    path: str = "<preload>"
    line: int = 1
    importer: str = "__main__"
    early: bool = False  # whether the script itself would reach it only after other work

    @property
    def is_standard(self) -> bool:
        return self.module.partition(".")[0] in sys.stdlib_module_names


class TopImports(NamedTuple):
    """The imports with which a script begins, and the reason why the list ends."""

    imports: Sequence[Import]
    ended_by: str | None  # as in "train.py:9 may affect later imports"


class _Ended(Exception):
    """The walk has reached the first thing that a later import may depend on."""


def find_top_imports(entry: Entry, named: Collection[str] = ()) -> TopImports:
    """List the script's first imports. The modules in `named` are taken like listed ones."""
    walk = _Walk([entry.first_path, *sys.path], named)
    name = "__main__" if entry.function is None else entry.target
    try:
        if entry.kind == "module":
            walk.follow(f"{entry.target}.__main__", main=name)
        else:
            walk.read(entry.main_file, name, "")
    except _Ended as reason:
        return TopImports(walk.imports, str(reason))
    except RecursionError:
        return TopImports(walk.imports, "an expression is too deep to read")
    return TopImports(walk.imports, None)


class _File(NamedTuple):
    path: str
    name: str
    package: str
    aliases: syntax.Aliases

    def at(self, node: ast.stmt) -> str:
        return f"{os.path.basename(self.path)}:{node.lineno}"


class _Walk:
    def __init__(self, search_path: list[str], named: Collection[str]) -> None:
        self.imports: list[Import] = []
        self._standard: list[Import] = []  # These matter only if a preloaded import follows them.
        self._search_path = search_path
        self._named = tuple(f"{name}." for name in named)
        self._seen: set[str] = set()
        self._budget_bytes = syntax.BUDGET_BYTES

    def follow(self, module: str, main: str | None = None) -> None:
        specs = find_module(module, self._search_path)
        package: list[str] = []
        for spec in specs:
            name = ".".join([*package, spec.name])
            if spec.submodule_search_locations is not None:
                package.append(spec.name)
            elif main and spec is specs[-1]:
                name = main
            if spec.origin:
                self.read(spec.origin, name, ".".join(package))

    def read(self, path: str, name: str, package: str) -> None:
        path = os.path.join(os.getcwd(), path)
        if path in self._seen:
            return
        self._seen.add(path)
        self._budget_bytes -= os.path.getsize(path) if os.path.isfile(path) else 0
        if self._budget_bytes < 0 or not (tree := syntax.parse(path)):
            raise _Ended(f"{os.path.basename(path)} could not be read")
        self._run(tree.body, _File(path, name, package, {}))

    def _run(self, body: Iterable[ast.stmt], file: _File) -> None:
        for node in body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                if not self._import(node, file):
                    raise _Ended(f"the module at {file.at(node)} was not found")
            elif isinstance(node, ast.Try):
                self._try(node, file)
            elif isinstance(node, ast.If) and (taken := _is_taken(node.test, file)) is not None:
                self._run(node.body if taken else node.orelse, file)
            elif not _has_no_effect(node, file):
                if _calls_init(node, file):
                    self._add(Import("torch"))
                raise _Ended(f"{file.at(node)} may affect later imports")

    def _try(self, node: ast.Try, file: _File) -> None:
        handlers = [each for handler in node.handlers for each in handler.body]
        for each in node.body:
            if not isinstance(each, ast.Import | ast.ImportFrom):
                self._run([each], file)
            elif not self._import(each, file):
                self._run([*handlers, *node.finalbody], file)
                return
        self._run([*node.orelse, *node.finalbody], file)

    def _import(self, node: ast.Import | ast.ImportFrom, file: _File) -> bool:
        """Record an import statement, and return False if one of its modules is missing."""
        names = syntax.imported(node, file.package, file.aliases)
        if isinstance(node, ast.Import):
            wanted = [Import(name) for name in names]
        else:
            members = [alias.name for alias in node.names]
            wanted = [Import(syntax.imported_from(node, file.package), members)]
        for each in wanted:
            root = each.module.partition(".")[0]
            if "ddplaunch.init" in names:
                self._add(Import("torch"))
            if root in ("ddplaunch", "__main__", *sys.builtin_module_names):
                continue
            if not (root and (specs := find_module(root, self._search_path))):
                return False
            each = each._replace(path=file.path, line=node.lineno, importer=file.name)
            if f"{each.module}.".startswith(self._named) or root == "torch":
                self._add(each)
            elif not syntax.is_installed(specs[0]):
                for name in [f"{each.module}.{member}" for member in each.members] or [each.module]:
                    self.follow(name)
            elif each.is_standard:
                self._standard.append(each)
            elif why := why_not_listed(root):
                raise _Ended(f"{root}, imported at {file.at(node)}, {why}")
            else:
                self._add(each)
        return True

    def _add(self, wanted: Import) -> None:
        # Python clears modules in the reverse of this order, and finalisers depend on that.
        self.imports += [*self._standard, wanted]
        self._standard.clear()


def _has_no_effect(node: ast.AST, file: _File) -> bool:
    """Tell whether running `node` can neither affect nor depend on a later import.

    Reading a variable counts as an effect, since a later import may set that variable.
    """
    parts = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call) and not _is_pure(node.func, file):
        return False
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return False
    if syntax.dotted(node, file.aliases) in ("os.environ", "os.environb"):
        return False
    if isinstance(node, ast.AugAssign) and syntax.dotted(node.target, file.aliases) == "sys.path":
        return False
    if isinstance(node, _DEFINITIONS):
        bare = [each for each in node.decorator_list if not isinstance(each, ast.Call)]
        if not all(_is_pure(each, file) for each in bare):
            return False
        if not isinstance(node, ast.ClassDef):
            parts = [node.args, *node.decorator_list]
    elif isinstance(node, ast.Lambda):
        parts = [node.args]
    elif isinstance(node, ast.stmt) and not isinstance(node, _SIMPLE):
        return False
    return all(_has_no_effect(part, file) for part in parts)


def _is_taken(test: ast.expr, file: _File) -> bool | None:
    """Return the value of a condition, or None if it is not known."""
    if syntax.dotted(test, file.aliases).endswith("TYPE_CHECKING"):
        return False
    return file.name == "__main__" if ast.unparse(test) == "__name__ == '__main__'" else None


def _is_pure(function: ast.expr, file: _File) -> bool:
    name = syntax.dotted(function, file.aliases)
    module = name.rpartition(".")[0]
    return name in _PURE or module in _PURE_MODULES.split() or name.endswith(".setter")


def _calls_init(node: ast.stmt, file: _File) -> bool:
    """Tell whether this is a line such as `ctx = ddplaunch.init()`, which imports torch."""
    call = node.value if isinstance(node, ast.Assign | ast.Expr) else None
    return isinstance(call, ast.Call) and syntax.dotted(call.func, file.aliases) == "ddplaunch.init"
