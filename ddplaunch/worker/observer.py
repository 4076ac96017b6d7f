"""Observe an import for habits: whatever would let a forked rank tell that it was preloaded."""

import functools
import os
import random
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import CodeType, FrameType
from typing import Any, NoReturn

from ddplaunch.detect import syntax
from ddplaunch.detect.imports import Import
from ddplaunch.detect.machine import VISIBILITY_VARIABLES
from ddplaunch.detect.torch_facts import is_set_too_late
from ddplaunch.preloading import Preload
from ddplaunch.rank import torch_private
from ddplaunch.worker import habits, known_habits
from ddplaunch.worker.files_seen import FilesSeen
from ddplaunch.worker.habits import Habit
from ddplaunch.worker.loaded import cuda_has_started
from ddplaunch.worker.process_state import State, shared_mappings, threads_that_a_fork_loses
from ddplaunch.worker.renewals import Renewals
from ddplaunch.worker.spies import Spies, WatchedVariables
from ddplaunch.worker.verdict import EVERYTHING, Verdict, effects, is_trusted, root

_IMPORTLIB: Any = sys.modules["_frozen_importlib"]  # no hook tells when a module is finished
_AUDITED = {"exec", "os.listdir", "os.scandir", *habits.AUDITED}


def _callers() -> Iterator[tuple[str, FrameType]]:
    """Each frame's package, from the innermost that is not ours to the first of a library."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if (package := root(str(frame.f_globals.get("__name__")))) != "ddplaunch":
            yield package, frame
            if package not in sys.stdlib_module_names:
                return
        frame = frame.f_back


class Observer:
    def __init__(self, order: Preload, give_up: Callable[[Verdict], NoReturn]) -> None:
        self.renewals = Renewals()
        self.variables_read: set[str] = set()
        self.files = FilesSeen()
        self._order, self._give_up = order, give_up
        self._before = set(sys.modules)
        self._active = self._forking = False
        self._culprits: dict[str, str] = {}  # what earlier imports have shown, and why
        self._ranks_read: set[str] = set()
        self._ranks_set: set[str] = set()
        self._ranks_change: set[str] = set()
        self._group_functions = torch_private.group_functions()
        self._spies = Spies()
        habits.post_spies(self._spies, order, self._found)
        self._spies.replace(os, "register_at_fork", self._gate_fork_handlers)
        self._spies.replace(random.Random, "seed", self._renew_if_unseeded)
        self._spies.listen(os, "stat lstat access", self.files.note_sought)
        self._audit_hook = functools.partial(self._audit)
        sys.addaudithook(self._audit_hook)

    def learn(self, verdict: Verdict) -> None:
        self._culprits |= dict.fromkeys(verdict.culprits, verdict.why)
        self._ranks_read.update(verdict.reads)
        self._ranks_set.update(verdict.sets)
        self._ranks_change.update(verdict.changes)

    def close(self) -> None:
        self._spies.withdraw(sys.modules[name] for name in sys.modules.keys() - self._before)
        # An audit hook stays for good, so it becomes the cheapest call that takes two arguments.
        self._audit_hook.__setstate__((slice, (), {}, None))  # type: ignore[attr-defined]

    def fork(self) -> int:
        """A fork of ours, which would not have happened under python."""
        self._forking = True
        try:
            return os.fork()
        finally:
            self._forking = False

    def observe(self, wanted: Import, work: Callable[[], None]) -> Verdict | None:
        """None if it was safe. At an outward habit it gives up, and does not return."""
        if EVERYTHING in self._ranks_change:
            return Verdict("an import before it changes the path or the working directory")
        self._wanted, self._why = wanted, ""
        self._stack: list[ModuleSpec] = []
        self._guilty: dict[str, ModuleSpec] = {}
        self._finished: list[tuple[str, str | None, bool]] = []  # importer; before any habit?
        self._threads: dict[str, list[ModuleSpec]] = {}
        self._files: dict[tuple[str, str], list[ModuleSpec]] = {}
        self._reads: set[str] = set()
        self._sets: set[str] = set()
        self._in_use = {name for name in self._ranks_change if name in sys.modules}
        self._load_plainly, _IMPORTLIB._load_unlocked = _IMPORTLIB._load_unlocked, self._load
        differing = [*self._order.rank_variables, *wanted.after_variables, *self._ranks_set]
        self._variables = WatchedVariables(differing, self._on_read, self._on_write)
        self._state, self._counts = State.now(), self._count_references()
        shared = shared_mappings()
        self._active = True
        self._spies.switch(True)
        try:
            work()
        except BaseException as error:
            self._note(f"its import raises {type(error).__name__}")
        self._check_state()
        self._active = False
        self._spies.switch(False)
        self._variables.close()
        _IMPORTLIB._load_unlocked = self._load_plainly
        if shared_mappings() > shared:
            self._note(f"{wanted.module} makes a lock or memory that forked ranks would share")
        for number, target in self._state.files & self._files.keys():
            self._stack = self._files[number, target]
            kind = target if target.startswith("/") else f"a {target.partition(':')[0]}"
            self._note(f"{self._importing()} keeps {kind} open")
        for thread in threads_that_a_fork_loses(self._threads, self.fork):
            self._stack = self._threads[thread]
            self._note(f"{self._importing()} {habits.STARTS_THREAD}")
        self.variables_read |= self._reads
        return self._verdict() if self._why else None

    # Following the modules

    def _load(self, spec: ModuleSpec) -> Any:
        name, importer = spec.name, self._stack[-1].name if self._stack else None
        # Looking at the process for every module would cost a tenth of the import.
        crosses = root(name) != root(importer or "") or name in known_habits.RENEWED
        if crosses:
            self._check_state()
        self._stack.append(spec)
        if name in self._culprits:
            self._note(self._culprits[name])
            self._give_up(self._verdict())
        self._spies.switch(self._judges())
        if self._is_projects_own(spec):
            self._note(f"it imports {name}, which is not an installed package")
            self._give_up(self._verdict())
        importers_profiler = sys.getprofile()
        self._profile(None)
        try:
            module = self._load_plainly(spec)
            self._finished.append((name, importer, not self._why))
            return module
        finally:
            self._profile(importers_profiler)
            if crosses:
                self._check_state()
                self.renewals.set_tripwire(name, lambda what: self._found(Habit(what)))
                self._counts = self._count_references()
            self._stack.pop()
            self._spies.switch(self._judges())

    # Warnings and tracebacks pass over importlib's frames, and so they must over this one.
    _load.__code__ = _load.__code__.replace(co_filename="<frozen importlib._bootstrap>")

    def _judges(self) -> bool:
        if self._stack and is_trusted(self._stack[-1].name):
            return False
        return all(spec.name != known_habits.TRUSTED_THROUGHOUT for spec in self._stack)

    def _is_projects_own(self, spec: ModuleSpec) -> bool:
        exempt = is_trusted(spec.name) or root(spec.name) in map(root, self._order.named)
        return spec.has_location and not exempt and self._judges() and not syntax.is_installed(spec)

    def _importing(self) -> str:
        return self._stack[-1].name if self._stack else self._wanted.module

    # Noticing habits

    def _found(self, habit: Habit) -> None:
        if not self._active or not self._judges():
            return
        self._active = False  # our own calls are no habits
        try:
            callers = list(_callers())
            if not self._is_excused(habit, callers):
                frame = callers[-1][1]
                place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
                self._note(f"{self._importing()} {habit.what} at {place}")
                if habit.outward:
                    self._give_up(self._verdict())
        finally:
            self._active = True

    def _is_excused(self, habit: Habit, callers: list[tuple[str, FrameType]]) -> bool:
        harmless = known_habits.HARMLESS.get(habit.what, ())
        for package, frame in callers:
            # Python writes its bytecode, and tempfile tries whether it can write at all.
            if package in harmless or frame.f_code.co_name in ("set_data", "_get_default_tempdir"):
                return package in harmless or package in sys.stdlib_module_names
        return self.renewals.covers(self._importing(), callers[0][1], habit.what)

    def _note(self, why: str) -> None:
        self._why = self._why or why
        self._guilty |= {spec.name: spec for spec in self._stack}

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _AUDITED or not self._active:
            return
        if event == "exec":
            self._on_code(arguments[0])
        elif event in habits.AUDITED and (habit := habits.habit_of_event(event, arguments)):
            self._found(habit)
        elif event in ("open", "os.listdir", "os.scandir") and self._judges():
            self.files.note_read(arguments[0])

    def _on_code(self, code: object) -> None:
        """What no spy can see shows in the names that a module uses at its top level."""
        if not isinstance(code, CodeType) or not self._stack or not self._judges():
            return
        if code.co_filename != self._stack[-1].origin:
            return
        if habits.may_call_natively(code.co_names):
            self._profile(self._on_call)
        own = root(self._importing())
        for name in self._ranks_change:
            if name in (self._in_use if name == own else map(root, code.co_names)):
                self._note(f"{self._importing()} uses {name}, which an import before it changes")

    def _profile(self, profiler: Any) -> None:
        if sys.getprofile() != profiler:
            self._active = False
            sys.setprofile(profiler)
            self._active = True

    def _on_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and (habit := habits.NATIVE_CALLS.get(function.__qualname__)):
            self._found(habit)

    def _on_read(self, name: str) -> None:
        self._reads.add(name)
        if name in self._wanted.after_variables or name in self._ranks_set:
            self._note(f"{self._importing()} reads {name}, which is set before its import")
        elif name in self._order.rank_variables:
            if self._judges():
                self._found(Habit(f"reads {name}"))
            else:
                self._note(f"{self._importing()} reads {name}")
            self._reads.discard(name)

    def _on_write(self, name: str) -> None:
        self._sets.add(name)
        earlier = (*self._wanted.after_variables, *self._wanted.after_reading)
        taken = {*earlier, *self._ranks_read, *self._ranks_set, *self._order.rank_variables}
        if name in taken or name in VISIBILITY_VARIABLES or is_set_too_late(name):
            self._found(Habit(f"sets {name}"))

    def _count_references(self) -> dict[str, int]:
        counts = {
            f"binds or replaces {getattr(function, '__name__', '')}": sys.getrefcount(function)
            for function in self._group_functions
        }
        return (
            counts
            | self.renewals.uses()
            | {"keeps a copy of the variables": self._variables.kept()}
        )

    def _check_state(self) -> None:
        """Whatever has changed since the last look is the doing of the innermost module."""
        self._active = False
        before, state, counts = self._state, State.now(), self._count_references()
        asks_driver = self._order.has_gpus or not self._stack  # it is slow to look for
        found = [habits.STARTS_CUDA] * (asks_driver and cuda_has_started())
        if self._judges():
            self._files |= {file: [*self._stack] for file in state.files - before.files}
            harmless = known_habits.HARMLESS[known_habits.USES_GENERATOR]
            if state.generators != before.generators and root(self._importing()) not in harmless:
                found.append(known_habits.USES_GENERATOR)
            found += [what for what, count in self._counts.items() if counts[what] != count]
            self._threads |= {thread: [*self._stack] for thread in state.threads - before.threads}
        for what in found:
            self._note(f"{self._importing()} {what}")
        self._state, self._counts, self._active = state, counts, True

    def _renew_if_unseeded(self, seed: Callable[..., None]) -> Callable[..., None]:
        harmless = known_habits.HARMLESS[known_habits.DRAWS]

        def seed_and_note(generator: random.Random, a: object = None, version: int = 2) -> None:
            seed(generator, a, version)
            if a is None and self._active and harmless.isdisjoint(dict(_callers())):
                self.renewals.add_generator(generator)

        return seed_and_note

    def _gate_fork_handlers(self, register: Callable[..., None]) -> Callable[..., None]:
        """A library's handlers run at our forks only if it is known to track its process id."""

        def gated(handler: Callable[[], object]) -> Callable[[], object]:
            return lambda: self._forking or handler()

        def register_gated(**handlers: Any) -> None:
            package = next(_callers())[0]
            needs_them = package in known_habits.HARMLESS[known_habits.READS_PID]
            if not needs_them and not is_trusted(package):
                handlers = {when: gated(handler) for when, handler in handlers.items()}
            register(**handlers)

        return register_gated

    # The verdict

    def _verdict(self) -> Verdict:
        self._active = False
        guilty = self._guilty
        packages = set(map(root, guilty or [self._wanted.module]))
        innocent = [
            name
            for name, importer, in_time in self._finished
            if (importer is None or importer in guilty)
            and ((in_time and guilty) or root(name) not in packages)
            and not any(f"{name}.".startswith(f"{each}.") for each in guilty)
            and root(name) not in sys.stdlib_module_names
            and name != self._wanted.module
        ]
        sets, changes = effects(guilty.values())
        variables = [*self._reads], [*self._sets, *sets]
        return Verdict(self._why, [*guilty], innocent, *variables, [*changes - packages])
