"""Unmap the libraries' code that ran once, on import, and would stay resident for the whole job.

It remains in the page cache, where the kernel may reclaim it, and is mapped again if it is used.
"""

import contextlib
import ctypes
import mmap
import re

_READ_ONLY_LIBRARY = re.compile(r"([0-9a-f]+)-([0-9a-f]+) r-.p .*\.so\b")
_CHANGED = re.compile(r"(?m)^(Anonymous|Swap): +[1-9]")  # by relocation, which would be lost


def release_library_pages() -> None:
    with contextlib.suppress(OSError), open("/proc/self/smaps", errors="replace") as file:
        madvise = ctypes.CDLL(None).madvise
        for mapping in re.split(r"\nVmFlags:.*\n", file.read()):
            if (found := _READ_ONLY_LIBRARY.match(mapping)) and not _CHANGED.search(mapping):
                start, end = (int(address, 16) for address in found.groups())
                madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
