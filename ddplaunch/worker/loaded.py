"""What this process has loaded or started so far."""

import contextlib
import ctypes
import os
import sys

from ddplaunch.detect.imports import Import


def is_loaded(wanted: Import) -> bool:
    """By the module's own names, since asking for a lazy member would import it."""
    names = getattr(sys.modules.get(wanted.module), "__dict__", None)
    return names is not None and all(member in names for member in wanted.members)


def _native_driver() -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    return None


def cuda_has_started() -> bool:
    """After which no forked child can use it."""
    if sys.modules["torch"].cuda.is_initialized():
        return True
    # Whoever has called cuInit, this fails until then, and starts nothing.
    count_devices = getattr(_native_driver(), "cuDeviceGetCount", None)
    return count_devices is not None and count_devices(ctypes.byref(ctypes.c_int())) == 0
