"""Do the script's first imports in the preloader, and check that a fork after them is safe."""

import contextlib
import ctypes
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from ddplaunch.base.debug import ignoring
from ddplaunch.detect.machine import driver_has_started
from ddplaunch.detect.top_imports import Import
from ddplaunch.plan.start import Preload
from ddplaunch.rank.hooks.after_fork import after_fork
from ddplaunch.rank.hooks.main_module import is_provided_by

_HARMLESS_THREAD = "jemalloc_bg_thd"  # pyarrow's allocator stops using it in a forked child
_NAMING_S = 0.2  # for a new thread to name itself


class Imported(NamedTuple):
    """What the imports have left behind."""

    output: Mapping[int, bytes] = {}  # by stream; each rank prints it, as its own import would
    variables: Collection[str] = ()  # those that they have set
    early: Collection[str] = ()  # the packages that are loaded sooner than the script would


class Unsafe(Exception):
    """An import has spoiled this process. `preload` is the plan for a fresh one."""

    def __init__(self, preload: Preload) -> None:
        self.preload = preload


def import_all(preload: Preload, folder: str) -> Imported:
    """Carry out the plan's imports in their order. `folder` is the script's."""
    variables, early = dict(os.environ), set[str]()
    guard = _ProjectGuard(folder, preload.named)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), guard)
    with _captured_output() as output:
        for position, wanted in enumerate(preload.imports):
            before = set(sys.modules)
            if problem := _import(wanted, guard, preload.named):
                raise Unsafe(_without(preload, position, problem))
            if wanted.early:
                early.update(filter(str.isidentifier, sys.modules.keys() - before), [wanted.module])
    sys.meta_path.remove(guard)
    if "torch" in sys.modules:
        with ignoring(Exception):  # Each rank then fails with the error, and reports it.
            import_module("ddplaunch.rank.start.set_up")
    changed = {name for name, _ in variables.items() ^ os.environ.items()}
    return Imported(output, changed, early)


def _without(preload: Preload, position: int, problem: str) -> Preload:
    """Drop the import at `position`, and those after it, which may depend on it."""
    module = preload.imports[position].module
    left = {module: f"importing {module} {problem}"}
    for later in preload.imports[position + 1 :]:
        if not later.is_standard:
            left.setdefault(later.module, f"it comes after {module}")
    kept = preload.imports[:position]
    if not any(each.module.partition(".")[0] == "torch" for each in kept):
        return preload._replace(imports=(), reason=left[module], left={})
    return preload._replace(imports=kept, left={**left, **preload.left})


def _import(wanted: Import, guard: "_ProjectGuard", named: Sequence[str]) -> str | None:
    """Run one import, and say what is wrong with forking after it, if anything."""
    members = ", ".join(wanted.members)
    text = f"from {wanted.module} import {members}" if members else f"import {wanted.module}"
    # It runs as the script's own line, which a warning may name.
    code = compile("\n" * (wanted.line - 1) + text, wanted.path, "exec")
    is_untested = f"{wanted.module}.".startswith(tuple(f"{name}." for name in named))
    generators = _generator_states()
    try:
        exec(code, {"__name__": wanted.importer, "__file__": wanted.path})
        has_seeded = is_untested and not generators.items() <= _generator_states().items()
        after_fork()  # A release that has moved one of its names should fail here, not in a rank.
    except BaseException as error:
        return guard.problem or f"raises {type(error).__name__}"
    if has_seeded:
        return "uses a global random generator"
    torch = sys.modules.get("torch")
    if driver_has_started() or (torch and torch.cuda.is_initialized()):
        return "starts CUDA"
    return guard.problem or ("starts a thread" if _has_other_threads() else None)


class _ProjectGuard:
    """Stops a package from importing a file of the project, which each rank must run itself."""

    def __init__(self, folder: str, named: Sequence[str]) -> None:
        # A folder that holds torch is an installation, as `pip install --target` makes one.
        listed = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        others = [each for each in listed if each and "-packages" not in each]
        self._folders = [folder, *(each for each in others if not is_provided_by(each, "torch"))]
        self._allowed = {name.partition(".")[0] for name in named}
        self.problem: str | None = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if path is not None or name in self._allowed:
            return
        if any(is_provided_by(folder, name) for folder in self._folders):
            self.problem = f"would load the project's own {name}"
            raise ImportError(self.problem)


@contextlib.contextmanager
def _captured_output() -> Iterator[dict[int, bytes]]:
    output: dict[int, bytes] = {}
    originals = {stream: os.dup(stream) for stream in (1, 2)}
    for stream in originals:
        with tempfile.TemporaryFile() as file:  # conda's Python has no os.memfd_create.
            os.dup2(file.fileno(), stream)
    tempfile.tempdir = None  # The script may yet set TMPDIR.
    try:
        yield output
    finally:
        for stream, original in originals.items():
            output[stream] = os.pread(stream, os.fstat(stream).st_size, 0)
            os.dup2(original, stream)
            os.close(original)


def _generator_states() -> dict[str, bytes]:
    """Return the state of each global generator that is loaded. A rank would reseed them."""
    states = {}
    for name, getter in (("random", "getstate"), ("numpy.random", "get_state")):
        if module := sys.modules.get(name):
            states[name] = pickle.dumps(getattr(module, getter)())
    if torch := sys.modules.get("torch"):
        state = torch.default_generator.get_state()
        states["torch"] = ctypes.string_at(state.data_ptr(), state.numel())
    return states


def _has_other_threads() -> bool:
    """Tell whether there are threads, which a forked child would lack."""

    def others() -> bool:
        for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
            with ignoring(OSError):
                if Path(f"/proc/self/task/{thread}/comm").read_text().strip() != _HARMLESS_THREAD:
                    return True
        return False

    if others():  # A library that is ready for a fork, as OpenBLAS is, ends its threads before one.
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
    give_up_at = time.monotonic() + _NAMING_S
    while (found := others()) and time.monotonic() < give_up_at:
        time.sleep(0.005)
    return found
