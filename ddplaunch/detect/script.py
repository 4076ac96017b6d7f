"""Scan a bounded amount of the script and of the project's modules, without running them."""

import ast
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from ddplaunch.detect import syntax
from ddplaunch.detect.entry import Entry, find_module
from ddplaunch.detect.torch_facts import FRAMEWORKS, read_at_import

_STARTS_GROUP = {"init_process_group", "init_device_mesh", "ddplaunch.init"}
_STARTS_GROUP |= {f"transformers.{name}" for name in ("Trainer", "Seq2SeqTrainer")}
_STARTS_GROUP |= {f"transformers.{name}TrainingArguments" for name in ("", "Seq2Seq")}
_NEEDS_DYNAMO = {"optim", "DistributedDataParallel", "torch.compile", "fsdp"}


class Script(NamedTuple):
    """The findings of a scan. Each is given as evidence, such as `torch.compile at t.py:12`."""

    starts_group: str | None = None
    needs_dynamo: str | None = None
    affects_dynamo: str | None = None  # a change of the path, or of a variable that dynamo reads
    calls_init: str | None = None
    calls_should_stop: str | None = None
    resumes: str | None = None  # by a framework or a loop that saves when it is warned
    changes_imports: str | None = None  # the first change of the path, or of any variable
    imported_first: Sequence[str] = ()  # the packages that are imported before that change


def scan(entry: Entry) -> Script:
    if entry.kind == "program":
        return Script()
    scanner = _Scanner([entry.first_path, *sys.path])
    if entry.kind == "module":
        scanner.follow(f"{entry.target}.__main__", 0, even_installed=True)
    else:
        scanner.read(entry.main_file, "", 0)
    return Script(**scanner.found, imported_first=scanner.imported_first)


class _Scanner:
    def __init__(self, search_path: list[str]) -> None:
        self.found: dict[str, str] = {}
        self._search_path = search_path
        self._seen: set[str] = set()
        self._budget_bytes = syntax.BUDGET_BYTES
        self.imported_first: list[str] = []

    def follow(self, module: str, depth: int, even_installed: bool = False) -> None:
        root = module.partition(".")[0]
        if (
            module in self._seen
            or root in ("torch", "", "__main__")
            or depth > syntax.MAX_IMPORT_DEPTH
        ):
            return
        self._seen.add(module)
        if root == "ddplaunch" and not even_installed:
            return
        package: list[str] = []
        for spec in find_module(module, self._search_path):
            if not package and syntax.is_installed(spec) and not even_installed:
                return
            if spec.submodule_search_locations is not None:
                package.append(spec.name)
            if spec.origin and spec.origin.endswith(".py"):
                self.read(spec.origin, ".".join(package), depth + 1)

    def read(self, path: str, package: str, depth: int) -> None:
        if path in self._seen or not os.path.isfile(path):
            return
        self._seen.add(path)
        size = os.path.getsize(path)
        if size > self._budget_bytes:
            return
        self._budget_bytes -= size
        if not (tree := syntax.parse(path)):
            return
        aliases: syntax.Aliases = {}
        for node in syntax.in_source_order(tree):
            where = f"{os.path.basename(path)}:{getattr(node, 'lineno', 0)}"
            if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "should_stop":
                self._note("calls_should_stop", "should_stop", where)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for name in syntax.imported(node, package, aliases):
                    self._note_import(name, where)
                    self.follow(name, depth)
            elif isinstance(node, ast.Name | ast.Attribute):
                self._note_name(syntax.dotted(node, aliases), where)
            for name in syntax.changed_by(node, aliases):
                what = (
                    "changes the path or variables" if name == syntax.ANYTHING else f"sets {name}"
                )
                self._note("changes_imports", what, where)
                if name == syntax.ANYTHING or read_at_import(name):
                    self._note("affects_dynamo", what, where)

    def _note_import(self, name: str, where: str) -> None:
        root = name.partition(".")[0]
        if "changes_imports" not in self.found:
            self.imported_first.append(root)
        if root in ("lightning", "pytorch_lightning", "trl"):
            self._note("resumes", root, where)
        if root in FRAMEWORKS:
            self._note("starts_group", root, where)
        if root in FRAMEWORKS or _NEEDS_DYNAMO & set(name.split(".")):
            self._note("needs_dynamo", name, where)

    def _note_name(self, name: str, where: str) -> None:
        last = name.rpartition(".")[2]
        if {name, last} & _STARTS_GROUP:
            self._note("starts_group", last if last in _STARTS_GROUP else name, where)
        if {name, last} & _NEEDS_DYNAMO or (last == "wrap" and name != "textwrap.wrap"):
            self._note("needs_dynamo", last, where)
        if name in ("ddplaunch.resumable", "transformers.Trainer", "transformers.Seq2SeqTrainer"):
            self._note("resumes", name, where)
        if name == "ddplaunch.init":
            self._note("calls_init", name, where)

    def _note(self, question: str, what: str, where: str) -> None:
        self.found.setdefault(question, f"{what} at {where}")
