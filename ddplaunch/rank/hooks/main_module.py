"""Give sys.path, sys.argv and __main__ the values that they have under `python`."""

import builtins
import os
import sys
from importlib.machinery import PathFinder
from types import ModuleType

from ddplaunch.detect.entry import Entry, find_module


def prepare_main_module(entry: Entry) -> None:
    folder = entry.first_path
    _forget_shadowed(folder)
    sys.path.insert(0, folder)
    sys.argv = [entry.target, *entry.arguments]
    if entry.function:
        return
    main = sys.modules["__main__"] = ModuleType("__main__")
    if "__mp_main__" in sys.modules:  # Spawned children know the script under this name.
        sys.modules["__mp_main__"] = main
    vars(main)["__builtins__"] = builtins
    if sys.version_info < (3, 14):
        vars(main)["__annotations__"] = {}
    if entry.kind == "module":
        specs = find_module(f"{entry.target}.__main__", sys.path)
        if specs and specs[-1].origin:
            main.__file__ = sys.argv[0] = specs[-1].origin
    elif not entry.is_folder:
        main.__file__ = os.path.join(os.getcwd(), entry.target)


def is_provided_by(folder: str, name: str) -> bool:
    """Tell whether `folder` has a module of this name, and not just a folder with no code."""
    spec = PathFinder.find_spec(name, [folder])
    return bool(spec and spec.origin)


def _forget_shadowed(folder: str) -> None:
    """Let the project's own modules win over those that we have imported, which we keep."""
    shadowed = {
        name
        for name, module in list(sys.modules.items())
        if name.isidentifier()
        and name not in ("__main__", "ddplaunch")
        and getattr(getattr(module, "__spec__", None), "has_location", False)
        and is_provided_by(folder, name)
    }
    for name in list(sys.modules):
        if name.partition(".")[0] in shadowed:
            del sys.modules[name]
