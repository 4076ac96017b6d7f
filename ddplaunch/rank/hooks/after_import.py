"""Call a function as soon as the script has imported some module."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(module: str, callback: Callable[[], None]) -> None:
    if module in sys.modules:  # It was preloaded.
        callback()
    else:
        sys.meta_path.insert(0, _Finder(module, callback))


class _Finder:
    def __init__(self, module: str, callback: Callable[[], None]) -> None:
        self._module, self._callback = module, callback

    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        if name != self._module:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path) for finder in others if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        loader: Any = spec and spec.loader
        if loader:
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module  # Other modules may share this loader.
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                execute(module)
                self._callback()

            loader.exec_module = exec_module
        return spec
