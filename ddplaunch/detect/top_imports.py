"""Find the installed packages that a script imports before it has done anything else.

It follows the statements in the order in which they will run, through the project's modules.
An import may depend on any line before it, so the first line with an effect ends the list.
"""

import ast
import os
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ddplaunch.detect import syntax
from ddplaunch.detect.entry import Entry, find_module
from ddplaunch.detect.imports import Import, Left

# Calls and decorators whose result is all that they do.
_PURE = {
    *("bool", "dict", "float", "frozenset", "int", "len", "list", "max", "min", "object", "range"),
    *("set", "sorted", "str", "tuple", "classmethod", "property", "staticmethod"),
    *("logging.getLogger", "os.environ.get", "os.getcwd", "os.getenv", "pathlib.Path"),
    *("contextlib.contextmanager", "re.compile", "torch.device", "torch.inference_mode"),
    *("torch.no_grad", "torch.enable_grad", "time.time", "time.monotonic", "time.perf_counter"),
    *("datetime.datetime.now", "?.resolve", "?.absolute"),  # as in Path(__file__).resolve()
}
_PURE_MODULES = (
    *("abc.", "collections.", "dataclasses.", "enum.", "functools.", "math.", "os.path."),
    *("typing.", "typing_extensions."),
)
_SIMPLE = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Assert, ast.Pass)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class TopImports(NamedTuple):
    imports: Sequence[Import] = ()
    left: Sequence[Left] = ()
    late: Sequence[Import] = ()  # the imports that are left, for a user who vouches for them


def find_top_imports(entry: Entry) -> TopImports:
    walk = _Walk([entry.first_path, *sys.path])
    name = "__main__" if entry.function is None else entry.target
    if entry.kind == "module":
        walk.follow(f"{entry.target}.__main__", main=name)
    elif os.path.isdir(entry.target):
        walk.read(os.path.join(entry.target, "__main__.py"), name, "")
    else:
        walk.read(entry.target, name, "")
    walk.add_lazy_members()
    return TopImports(walk.imports, walk.left, walk.late)


class _File(NamedTuple):
    path: str
    name: str
    package: str
    tree: ast.Module
    aliases: syntax.Aliases

    def at(self, node: ast.AST) -> str:
        return f"{os.path.basename(self.path)}:{getattr(node, 'lineno', 0)}"


class _Walk:
    def __init__(self, search_path: list[str]) -> None:
        self.imports: list[Import] = []
        self.late: list[Import] = []
        self.left: list[Left] = []
        self._search_path = search_path
        self._files: dict[str, _File] = {}
        self._variables: list[str] = []
        self._read: list[str] = []
        self._ended_by: str | None = None
        self._depth, self._budget_bytes = 0, syntax.BUDGET_BYTES

    def follow(self, module: str, main: str | None = None) -> None:
        specs = find_module(module, self._search_path)
        package: list[str] = []
        for spec in specs:
            is_package = spec.submodule_search_locations is not None
            name = ".".join([*package, spec.name])
            package += [spec.name] * is_package
            is_main = main and spec is specs[-1] and not is_package
            if spec.origin and spec.origin.endswith(".py"):
                self.read(spec.origin, main if main and is_main else name, ".".join(package))
            elif spec.origin:
                self._end(f"{name}, which is compiled")

    def read(self, path: str, name: str, package: str) -> None:
        path = os.path.join(os.getcwd(), path)
        if path in self._files:
            return
        self._budget_bytes -= os.path.getsize(path) if os.path.isfile(path) else 0
        may_read = self._depth < syntax.MAX_IMPORT_DEPTH and self._budget_bytes >= 0
        if not (tree := syntax.parse(path) if may_read else None):
            self._end(f"{os.path.basename(path)}, which the scan could not read")
            return
        self._files[path] = file = _File(path, name, package, tree, {})
        self._depth += 1
        for statement in tree.body:
            try:
                self._run([statement], file)
            except RecursionError:
                self._end(file.at(statement))
        self._depth -= 1

    def _end(self, by: str) -> None:
        self._ended_by = self._ended_by or by

    def _run(self, body: Iterable[ast.stmt], file: _File) -> None:
        for node in body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                if not self._import(node, file):
                    self._end(f"{file.at(node)}, whose module was not found")
            elif isinstance(node, ast.Try):
                self._try(node, file)
            elif isinstance(node, ast.If) and (taken := _is_taken(node.test, file)) is not None:
                self._run(node.body if taken else node.orelse, file)
            elif not self._has_no_effect(node, file):
                self._end(file.at(node))
                if isinstance(node, ast.If | ast.With):
                    self._run([*node.body, *getattr(node, "orelse", ())], file)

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
        """False if a module is missing."""
        names = syntax.imported(node, file.package, file.aliases)
        if isinstance(node, ast.Import):
            wanted = [Import(name) for name in names]
        else:
            members = [alias.name for alias in node.names]
            wanted = [Import(syntax.imported_from(node, file.package), members)]
        for each in wanted:
            root = each.module.partition(".")[0]
            if root in sys.stdlib_module_names or root in ("ddplaunch", "__main__"):
                continue
            if not (root and (specs := find_module(root, self._search_path))):
                return False
            if syntax.is_installed(specs[0]):
                self._add(each._replace(path=file.path, line=node.lineno, importer=file.name))
                continue
            for name in [f"{each.module}.{member}" for member in each.members] or [each.module]:
                self.follow(name)
        return True

    def _add(self, found: Import) -> None:
        found = found._replace(after_variables=(*self._variables,), after_reading=(*self._read,))
        if not self._ended_by:
            self.imports.append(found)
            return
        self.late.append(found)
        if found.module not in {each.module for each in self.imports}:
            self.left.append(Left(found.module, f"its import may depend on {self._ended_by}"))

    def _has_no_effect(self, node: ast.AST, file: _File) -> bool:
        """Setting a variable by name counts as none, since an import that reads it is seen."""
        names = syntax.variables_set(node, file.aliases)
        parts = list(ast.iter_child_nodes(node))
        if names is not None:
            self._variables += names
            if not _names_are_written_out(node):
                return False
        elif isinstance(node, ast.Call):
            if not _is_pure(node.func, file):
                return False
        elif isinstance(node, ast.Attribute | ast.Subscript):
            if not isinstance(node.ctx, ast.Load):
                return False
        elif isinstance(node, _DEFINITIONS):
            bare = [each for each in node.decorator_list if not isinstance(each, ast.Call)]
            if not all(_is_pure(each, file) for each in bare):
                return False
            if not isinstance(node, ast.ClassDef):
                parts = [node.args, *node.decorator_list]
        elif isinstance(node, ast.Constant) and str(node.value).isupper():
            self._read.append(str(node.value))
        elif isinstance(node, ast.Lambda):
            parts = [node.args]
        elif isinstance(node, ast.stmt) and not isinstance(node, (*_SIMPLE, ast.If)):
            return False
        return all(self._has_no_effect(part, file) for part in parts)

    def add_lazy_members(self) -> None:
        """After `import transformers`, it is `transformers.Trainer` that imports most of it."""
        whole = {each.module for each in self.imports if not each.members}
        whole = {name for name in whole if name.partition(".")[0] != "torch"}
        used: dict[tuple[str, str], Import] = {}
        changed: dict[str | None, str] = {}
        for file in self._files.values() if whole else ():
            for node in syntax.in_source_order(file.tree):
                if (names := syntax.variables_set(node, file.aliases)) is not None:
                    self._variables += names
                    if not _names_are_written_out(node):
                        changed.setdefault(None, file.at(node))
                elif package := syntax.package_changed(node, file.aliases):
                    changed.setdefault(package, file.at(node))
                elif isinstance(node, ast.Attribute):
                    module = syntax.dotted(node.value, file.aliases)
                    if module in whole:
                        member = Import(module, [node.attr], file.path, node.lineno, file.name)
                        used.setdefault((module, node.attr), member._replace(certain=False))
        for member in used.values():
            member = member._replace(after_variables=tuple(self._variables))
            is_late = None in changed or member.module.partition(".")[0] in changed
            (self.late if is_late else self.imports).append(member)


def _is_taken(test: ast.expr, file: _File) -> bool | None:
    """None unless the condition's value is known."""
    if syntax.dotted(test, file.aliases).endswith("TYPE_CHECKING"):
        return False
    return file.name == "__main__" if ast.unparse(test) == "__name__ == '__main__'" else None


def _is_pure(function: ast.expr, file: _File) -> bool:
    name = syntax.dotted(function, file.aliases)
    return name in _PURE or name.startswith(_PURE_MODULES) or name.endswith(".setter")


def _names_are_written_out(setting: ast.AST) -> bool:
    if isinstance(setting, ast.Subscript):
        return isinstance(setting.slice, ast.Constant)
    assert isinstance(setting, ast.Call)
    if not isinstance(setting.func, ast.Attribute) or setting.func.attr == "load_dotenv":
        return False
    first = setting.args[:1]
    names = first[0].keys if first and isinstance(first[0], ast.Dict) else first
    named = all(keyword.arg for keyword in setting.keywords)
    return named and all(isinstance(name, ast.Constant) for name in names)
