"""Values that an import has fixed but not used, and that each rank makes again for itself."""

import linecache
import random
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ddplaunch.worker.known_habits import DRAWS, RENEWED
from ddplaunch.worker.spies import Tripwire


class _Renewal(NamedTuple):
    assignment: CodeType
    names: dict[str, Any]
    habit: str

    def place(self, target: str) -> tuple[dict[str, Any], str]:
        owner, _, name = target.rpartition(".")
        return vars(self.names[owner]) if owner else self.names, name


class Renewals:
    def __init__(self) -> None:
        self._by_module: dict[str, _Renewal] = {}
        self._tripwires: dict[str, Tripwire] = {}
        self._generators: list[tuple[random.Random, object]] = []  # each with its first state

    def add_generator(self, generator: random.Random) -> None:
        self._generators.append((generator, generator.getstate()))

    def covers(self, module: str, frame: FrameType | None, habit: str) -> bool:
        """Whether the module is at the very line that is known. Another release may not be."""
        while frame and not (
            frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == module
        ):
            frame = frame.f_back
        if module not in RENEWED or not frame:
            return False
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        if not line.startswith(f"{RENEWED[module]} = ") or line.count("(") != line.count(")"):
            return False
        assignment = compile(line, frame.f_code.co_filename, "exec")
        self._by_module.setdefault(module, _Renewal(assignment, frame.f_globals, habit))
        return True

    def set_tripwire(self, module: str, on_use: Callable[[str], None]) -> None:
        """Once the module is imported."""
        if renewal := self._by_module.get(module):
            names, name = renewal.place(RENEWED[module])
            if type(names[name]) is not Tripwire:  # Lightning's two packages share one
                habit = f"uses {RENEWED[module]}, for which {module} {renewal.habit}"
                names[name] = self._tripwires[habit] = Tripwire(names[name], lambda: on_use(habit))

    def uses(self) -> dict[str, int]:
        """By habit, a count that changes when the value is copied, replaced or drawn from."""
        counts = {habit: sys.getrefcount(tripwire) for habit, tripwire in self._tripwires.items()}
        return counts | {DRAWS: sum(each.getstate() != state for each, state in self._generators)}

    def renew(self) -> None:
        for generator, _ in self._generators:
            generator.seed()
        for module, renewal in self._by_module.items():
            names, name = renewal.place(RENEWED[module])
            names.pop(name, None)
        for renewal in self._by_module.values():
            exec(renewal.assignment, renewal.names)
