"""Spare a forked rank the cost of taking torch apart, which copies every page that it shares.

Python still exits normally: exit handlers, threads, finalisers and the script's own modules are
handled as ever. Only what was loaded before the fork is left standing.
"""

import atexit
import contextlib
import ctypes
import gc
import io
import os
import re
import sys
import weakref
from pathlib import Path

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def _native_libraries() -> set[str]:
    """Those that Python and libc load for themselves have nothing to do at exit."""
    maps = Path("/proc/self/maps").read_text(errors="replace")
    paths = set(re.findall(r"(?m) r-xp \S+ \S+ \S+ +(/.*)$", maps))
    return {path for path in paths if "/lib-dynload/" not in path and "/libnss_" not in path}


class QuickExit:
    """Make it before all else, so that it has the very last exit handler."""

    def __init__(self) -> None:
        self._modules: set[str] = set()
        self._libraries: set[str] = set()
        atexit.register(self._finish)

    def note_preloaded(self) -> None:
        if sys.platform != "linux":
            return
        self._modules, self._libraries = set(sys.modules), _native_libraries()
        # At exit torch takes each of its operators out of its own table again.
        for finaliser in list(getattr(weakref.finalize, "_registry", ())):
            if (call := finaliser.peek()) and call[1].__module__ == "torch.library":
                finaliser.atexit = False

    def _finish(self) -> None:
        if "torch" not in self._modules:
            return
        if any(kind.__module__ == "nanobind" for kind in type.__subclasses__(type)):
            gc.unfreeze()  # nanobind, which triton uses, lists whatever is left as a leak
            return
        self._release_script()
        in_use = sys.modules["torch"].cuda.is_initialized() or "LD_PRELOAD" in os.environ
        libc = ctypes.CDLL(None)
        # Any other native library may have files to close, so then C's exit runs in full.
        if not in_use and _native_libraries() <= self._libraries and hasattr(libc, "on_exit"):
            libc.on_exit(libc._exit, None)  # handlers run last to first
            libc["__cxa_atexit"](libc.fflush, None, None)
        ours = {"__main__", "__mp_main__", *sys.stdlib_module_names}
        names = [name for name in self._modules if name.partition(".")[0] not in ours]
        standing = [sys.modules.pop(name, None) for name in names]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(standing))

    def _release_script(self) -> None:
        """torch may hold on to something of the script's, which must not keep it from ending."""
        for name in (sys.modules.keys() - self._modules) | {"__main__"}:
            module = sys.modules.get(name)
            if type(module) is type(sys):
                # It now lives as long as its globals do, and Python clears the modules that live.
                vars(module)["__ddplaunch_module__"] = module
        for young in gc.get_objects():  # the preloaded objects are frozen, and not among these
            if type(young) in _BUFFERED:
                with contextlib.suppress(OSError, ValueError):
                    young.flush()
