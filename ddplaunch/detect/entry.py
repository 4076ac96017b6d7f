"""Describe and find what the ranks run: a script, a function in one, a module or a program."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from shutil import which
from string import Template
from typing import Literal, NamedTuple

from ddplaunch.base.errors import UsageError
from ddplaunch.base.wire import record


@record
class Entry(NamedTuple):
    """The script, module or program that each rank runs, with its arguments."""

    kind: Literal["script", "module", "program"]
    target: str
    function: str | None = None
    arguments: Sequence[str] = ()

    @property
    def first_path(self) -> str:
        """Return the folder that `python` would put at the front of sys.path."""
        if self.kind != "script":
            return os.getcwd()
        path = os.path.realpath(self.target)
        return path if self.is_folder else os.path.dirname(path)

    @property
    def is_folder(self) -> bool:
        """Tell whether the script is a folder or an archive, whose `__main__.py` is run."""
        return os.path.isdir(self.target) or self.target.endswith((".zip", ".pyz"))

    @property
    def main_file(self) -> str:
        return os.path.join(self.target, "__main__.py") if self.is_folder else self.target

    def for_rank(self, local_rank: int) -> "Entry":
        """Fill in `${local_rank}` as torchrun does. Arguments without it keep every `$`."""
        arguments = [
            Template(word).safe_substitute(local_rank=local_rank)
            if re.search(r"\$\{?local_rank\b", word)
            else word
            for word in self.arguments
        ]
        return self._replace(arguments=arguments)


def read_entry(words: Sequence[str], module: bool = False, program: bool = False) -> Entry:
    if not words:
        raise UsageError("no script was given. Run `ddplaunch train.py`, or see --help.")
    target, *arguments = words
    if program:
        return Entry("program", target, None, arguments)
    kind: Literal["module", "script"] = "module" if module else "script"
    path, _, function = target.rpartition(":")
    if path and function.isidentifier() and not os.path.exists(target):
        return Entry(kind, path, function, arguments)
    return Entry(kind, target, None, arguments)


def find_module(name: str, search_path: Sequence[str]) -> list[ModuleSpec]:
    """Return the specs along a dotted name, as far as they exist, without importing anything."""
    specs: list[ModuleSpec] = []
    for part in name.split("."):
        spec = PathFinder.find_spec(part, search_path)
        if spec is None and not specs:  # Editable installs bring finders of their own.
            spec = next(filter(None, (f.find_spec(part, None) for f in sys.meta_path)), None)
        if spec is None:
            break
        specs.append(spec)
        search_path = list(spec.submodule_search_locations or ())
    return specs


def check_exists(entry: Entry, env: Mapping[str, str]) -> None:
    """Raise UsageError if the script, module or program cannot be found."""
    target = entry.target
    if entry.kind == "module":
        if len(find_module(target, [os.getcwd(), *sys.path])) <= target.count("."):
            raise UsageError(
                f"{sys.executable} finds no module {target!r} from {os.getcwd()}. "
                "Check the name, or install its package."
            )
        return
    if entry.kind == "script" and os.path.exists(target):
        return
    is_program = which(target, path=env.get("PATH"))
    if entry.kind == "script":
        fix = "For a program, add --no-python." if is_program else "Check the path."
        raise UsageError(f"there is no script {target!r} in {os.getcwd()}. {fix}")
    if not is_program:
        raise UsageError(f"{target!r} is no program on PATH. Give the path of an executable file.")
