"""Spare a forked rank the cost of taking apart what was preloaded, which copies every shared page.

Python still exits normally: exit handlers, threads and the script's own modules are handled as
ever. The preloaded modules are left standing, and what only they keep alive is finalised in place.
"""

import atexit
import contextlib
import ctypes
import gc
import io
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType

from ddplaunch.worker.native_exit import NativeExit

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def _with_finalisers(objects: list[object]) -> list[object]:
    """Those with a __del__ written in Python, and files such as gzip's, which end as they close."""

    def has_one(kind: type) -> bool:
        found = next((vars(each)["__del__"] for each in kind.__mro__ if "__del__" in vars(each)), 0)
        is_wrapper = io.IOBase.__base__ in kind.__mro__ and kind.__module__ != "_io"
        return isinstance(found, FunctionType) or is_wrapper

    kinds = list(map(type, objects))  # there may be a million, so no loop is in Python
    wanted = set(filter(has_one, set(kinds)))
    return list(itertools.compress(objects, map(wanted.__contains__, kinds))) if wanted else []


def _flush(objects: Iterable[object]) -> None:
    for each in objects:
        if type(each) in _BUFFERED:
            with contextlib.suppress(OSError, ValueError):
                each.flush()  # type: ignore[attr-defined]


class _WhenDropped:
    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def __del__(self) -> None:
        self._callback()


class QuickExit:
    """Make it before all else, so that it has the very last exit handler."""

    def __init__(self) -> None:
        self._modules: list[str] = []
        self._native: NativeExit | None = None
        self._to_finalise: list[Callable[[], object]] = []
        atexit.register(self._finish)

    def note_torch(self) -> None:
        if sys.platform == "linux":
            with contextlib.suppress(AttributeError):
                self._native = NativeExit()
            self._leave_standing()

    def _leave_standing(self) -> None:
        ours = {"__main__", "__mp_main__", *sys.stdlib_module_names}
        self._modules = [name for name in sys.modules if name.partition(".")[0] not in ours]
        # At exit torch takes each of its operators out of its own table again.
        for finaliser in list(getattr(weakref.finalize, "_registry", ())):
            if (call := finaliser.peek()) and call[1].__module__ == "torch.library":
                finaliser.atexit = False
        gc.freeze()

    def note_packages(self) -> None:
        if self._native:
            self._native.note_packages()
        for each in _with_finalisers(gc.get_objects()):
            try:
                self._to_finalise.append(weakref.ref(each))
            except TypeError:  # it has __slots__
                self._to_finalise.append(lambda kept=each: kept)  # type: ignore[misc]
        self._leave_standing()

    def _finish(self) -> None:
        if not self._modules:
            return
        if any(kind.__module__ == "nanobind" for kind in type.__subclasses__(type)):
            gc.unfreeze()  # nanobind, which triton uses, lists whatever is left as a leak
            return
        if self._native:
            self._native.skip_torch()
        # Python collects the script's garbage, and then clears the modules that still live, from
        # the last to the first. So this one's turn comes when all else is still whole.
        last = sys.modules["__last__"] = ModuleType("__last__")
        vars(last)["trigger"] = _WhenDropped(self._finalise_survivors)
        standing = [last, *(sys.modules.pop(name, None) for name in self._modules)]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(standing))

    def _finalise_survivors(self) -> None:
        young = gc.get_objects()  # the preloaded objects are frozen, and not among these
        _flush(young)
        for each in (*(find() for find in self._to_finalise), *_with_finalisers(young)):
            if each is not None and type(each) is not _WhenDropped:
                ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(each))
        _flush(young)
