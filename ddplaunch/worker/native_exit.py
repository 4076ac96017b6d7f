"""Run C's exit without torch's static destructors, which take each operator out of its tables.

Exit handlers run last to first. One of ours comes right after those of torch's import, and does
nothing unless a rank has armed it. Then it ends the process, once the other libraries are done.
"""

import contextlib
import ctypes
import os
import re
import sys
from ctypes import byref, c_int, c_void_p


class _Switch(ctypes.Structure):
    """<pthread.h>'s cleanup frame, which is a call with a condition. Python is gone by then."""

    _fields_ = (("call", c_void_p), ("argument", c_void_p), ("is_on", c_int), ("unused", c_int))


def _libraries() -> set[tuple[str, str]]:
    """Each with its address. Those that Python and libc load for themselves do nothing at exit."""
    with open("/proc/self/maps", errors="replace") as maps:
        found = re.findall(r"(?m)^(\S+) r-xp \S+ \S+ \S+ +(/.*)$", maps.read())
    return {(path, at) for at, path in found if not re.search("/lib-dynload/|/libnss_", path)}


class NativeExit:
    def __init__(self) -> None:
        """Make it once torch is imported. Raises AttributeError unless libc is glibc."""
        self._libc = libc = ctypes.CDLL(None)
        self._preloaded: set[tuple[str, str]] | None = _libraries()
        self._destructors: list[int] = []
        # It registers the next handler, since only a handler is told the exit status.
        self._switch = _Switch(*(ctypes.cast(f, c_void_p) for f in (libc.on_exit, libc.quick_exit)))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._switch))
        libc["__cxa_atexit"](libc["__pthread_cleanup_routine"], byref(self._switch), None)
        # C++ flushes std::cout and std::clog after the last library's destructors, torch's too.
        with contextlib.suppress(OSError):
            cxx = ctypes.CDLL("libstdc++.so.6", os.RTLD_NOLOAD)
            for stream in ("_ZSt4cout", "_ZSt4clog"):
                libc["__cxa_atexit"](cxx["_ZNSo5flushEv"], cxx[stream], None)

    def note_packages(self) -> None:
        from ddplaunch.worker import elf

        torchs, loaded, self._preloaded = self._preloaded or set(), _libraries(), None
        with contextlib.suppress(OSError):  # such as a file that has been deleted since
            others = elf.with_dependencies(path for path, _ in sorted(loaded - torchs))
            if not any("libc10.so" in library.needed() for library in others):
                self._destructors = [each for library in others for each in library.destructors()]
                self._preloaded = loaded

    def skip_torch(self) -> None:
        """Unless a device, a profiler or an extension of torch may depend on its destructors."""
        in_use = sys.modules["torch"].cuda.is_initialized() or "LD_PRELOAD" in os.environ
        if not in_use and _libraries() == self._preloaded:
            register = self._libc["__cxa_at_quick_exit"]
            for function in (self._libc.fflush, *map(c_void_p, self._destructors)):
                register(function, None)  # each will be called with NULL
            self._switch.is_on = True
