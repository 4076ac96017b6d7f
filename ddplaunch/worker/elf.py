"""The functions that glibc's loader calls at exit for a loaded library, as <link.h> lists them."""

import ctypes
import itertools
import os
from collections.abc import Iterable
from ctypes import c_size_t as Word

_RTLD_DI_LINKMAP = 2
_NEEDED, _STRTAB, _FINI, _FINI_ARRAY, _FINI_ARRAYSZ = 1, 5, 13, 26, 28
_libc = ctypes.CDLL(None)
_libc.dlopen.restype = Word


class Library:
    def __init__(self, name: str) -> None:
        """Raises OSError unless it is loaded."""
        link_map = ctypes.POINTER(Word)()
        if not (handle := Word(_libc.dlopen(os.fsencode(name), os.RTLD_LAZY | os.RTLD_NOLOAD))):
            raise OSError(f"{name} is not loaded")
        _libc.dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(link_map))
        _libc.dlclose(handle)
        self.base, _, dynamic = link_map[:3]
        entries = ctypes.cast(dynamic, ctypes.POINTER(Word * 2))
        pairs = (entries[index][:] for index in itertools.count())
        self._entries = list(itertools.takewhile(lambda pair: pair[0], pairs))

    def _values(self, wanted: int) -> list[int]:
        return [value for tag, value in self._entries if tag == wanted]

    def needed(self) -> list[str]:
        (strings,) = self._values(_STRTAB)
        strings += self.base * (strings < self.base)  # the loader relocates it on some processors
        return [os.fsdecode(ctypes.string_at(strings + each)) for each in self._values(_NEEDED)]

    def destructors(self) -> list[int]:
        """Their addresses, from the last that is called to the first."""
        found = [self.base + each for each in self._values(_FINI)]
        for start, size in zip(self._values(_FINI_ARRAY), self._values(_FINI_ARRAYSZ), strict=True):
            found += (Word * (size // ctypes.sizeof(Word))).from_address(self.base + start)
        return found


def with_dependencies(names: Iterable[str]) -> list[Library]:
    """Each comes after all that it needs."""
    visited: set[str | int] = set()
    ordered = []

    def visit(name: str) -> None:
        if name not in visited and (library := Library(name)).base not in visited:
            visited.update((name, library.base))
            for each in library.needed():
                visit(each)
            ordered.append(library)

    for name in names:
        visit(name)
    return ordered
