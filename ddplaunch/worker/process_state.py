"""What an import may leave behind in the process, whether by Python or by native code."""

import contextlib
import ctypes
import os
import random
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ddplaunch.worker.known_habits import HARMLESS_THREADS

_NAMING_S = 0.2  # a new thread may not yet have named itself


class State(NamedTuple):
    files: frozenset[tuple[str, str]]  # each descriptor, and what it leads to
    threads: frozenset[str]
    generators: tuple[object, ...]

    @classmethod
    def now(cls) -> "State":
        seed = sys.modules["torch"].default_generator.get_state()
        numpy_state = getattr(sys.modules.get("numpy.random"), "get_state", None)
        numpy_parts = numpy_state(legacy=False)["state"] if numpy_state else {}
        generators = (
            random.getstate(),
            ctypes.string_at(seed.data_ptr(), seed.numel()),
            [getattr(part, "tobytes", lambda part=part: part)() for part in numpy_parts.values()],
        )
        return cls(_open_files(), frozenset(os.listdir("/proc/self/task")), generators)


def _open_files() -> frozenset[tuple[str, str]]:
    found = []
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            found.append((number, os.readlink(f"/proc/self/fd/{number}")))
    return frozenset(found)


def shared_mappings() -> int:
    """A semaphore or shared memory has one, even when its file is closed."""
    return Path("/proc/self/maps").read_bytes().count(b" rw-s ")


def threads_that_a_fork_loses(threads: Iterable[str], fork: Callable[[], int]) -> list[str]:
    """A library that is ready for a fork, as OpenBLAS is, ends its threads before one."""

    def remaining() -> list[str]:
        found = []
        for thread in threads:
            with contextlib.suppress(OSError):
                name = Path(f"/proc/self/task/{thread}/comm").read_text().strip()
                found += [thread] * (name not in HARMLESS_THREADS)
        return found

    if remaining():
        if (child := fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
    give_up_at = time.monotonic() + _NAMING_S
    while (found := remaining()) and time.monotonic() < give_up_at:
        time.sleep(0.005)
    return found
