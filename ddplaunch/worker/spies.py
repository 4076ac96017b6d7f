"""Stand between a library and the functions that it calls, for as long as it is imported."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, cast

Listener = Callable[..., None]


class _Spy:
    """Not a function: one that a library has stored in a class must not become a method."""

    def __init__(self, original: Any, stand_in: Callable[..., Any]) -> None:
        self.__wrapped__, self.stand_in = original, stand_in

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.stand_in(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(other == self.__wrapped__)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> Any:
        return next, (iter([self.__wrapped__]),)


class Spies:
    def __init__(self) -> None:
        self._posts: list[tuple[Any, str, Any, Any]] = []  # owner, name, original and spy
        self._on = False

    def replace(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        if (original := getattr(owner, name, None)) is not None:
            spy = wrap(original) if isinstance(owner, type) else _Spy(original, wrap(original))
            self._posts.append((owner, name, original, spy))

    def listen(self, owner: Any, names: str, listener: Listener) -> None:
        """`listener` gets the arguments of each call, before the call."""

        def wrap(original: Any) -> Any:
            function: Any = original.fget if isinstance(original, property) else original

            def call(*args: Any, **kwargs: Any) -> Any:
                listener(*args, **kwargs)
                return function(*args, **kwargs)

            return call if function is original else property(call, original.fset)

        for name in names.split():
            self.replace(owner, name, wrap)

    def switch(self, on: bool) -> None:
        """What a library has replaced in its turn stays as it is."""
        if on != self._on:
            self._on = on
            for owner, name, original, spy in self._posts:
                if not on and vars(owner).get(name) is spy:
                    setattr(owner, name, original)
                elif on and vars(owner).get(name, original) is original:
                    setattr(owner, name, spy)

    def withdraw(self, modules: Iterable[ModuleType]) -> None:
        """Also from `from os import getpid`. One that is kept anywhere else passes calls on."""
        self.switch(False)
        for _, _, original, spy in self._posts:
            if isinstance(spy, _Spy):
                spy.stand_in = original
        for module in modules:
            names = getattr(module, "__dict__", {})
            if _Spy in map(type, names.values()):
                names.update({n: v.__wrapped__ for n, v in names.items() if type(v) is _Spy})


class WatchedVariables:
    """Reports each use of os.environ. The names in `differing` seem to be set, as in a rank."""

    def __init__(
        self,
        differing: Iterable[str],
        on_read: Callable[[str], None],
        on_write: Callable[[str], None],
    ) -> None:
        self._plain = plain = cast(Any, type(os.environ))
        pretended = {os.fsencode(name): b"1" if "SIZE" in name else b"0" for name in differing}
        self._tripwires = tripwires = {
            key: Tripwire(value.decode(), functools.partial(on_read, os.fsdecode(key)))
            for key, value in pretended.items()
        }
        # The reads still to come if all is being copied. Many a library does that to look for a
        # prefix, so then a value counts as read only when it is used or kept.
        sweep: list[bytes] = []

        class Watched(plain):  # type: ignore[misc,valid-type]
            def __getitem__(self, key: Any) -> Any:
                encoded = self.encodekey(key)
                if sweep and sweep.pop() != encoded:
                    sweep.clear()
                if sweep and encoded in tripwires:
                    return tripwires[encoded]
                on_read(os.fsdecode(key))
                if encoded in pretended and encoded not in self._data:
                    return self.decodevalue(pretended[encoded])
                return plain.__getitem__(self, key)

            def __setitem__(self, key: Any, value: Any) -> None:
                on_write(os.fsdecode(key))
                plain.__setitem__(self, key, value)

            def __delitem__(self, key: Any) -> None:
                on_write(os.fsdecode(key))
                plain.__delitem__(self, key)

            def __iter__(self) -> Iterator[Any]:
                same = [key for key in self._data if key not in pretended]
                keys = [*same[:1], *pretended, *same[1:]]
                sweep[:] = reversed(keys)
                return map(self.decodekey, keys)

        os.environ.__class__ = os.environb.__class__ = Watched

    def kept(self) -> int:
        """A count that grows when a value from a copy is stored."""
        return sum(map(sys.getrefcount, self._tripwires.values()))

    def close(self) -> None:
        os.environ.__class__ = os.environb.__class__ = self._plain


class Tripwire:
    """Holds the place of a value that each rank will make for itself, and tells of any use."""

    __slots__ = ("_on_use", "_value")

    def __init__(self, value: object, on_use: Callable[[], None]) -> None:
        self._value, self._on_use = value, on_use

    def __getattr__(self, name: str) -> Any:
        self._on_use()
        return getattr(self._value, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.__getattr__("__class__")


def _tripping(name: str) -> Callable[..., Any]:
    return lambda self, *args: self.__getattr__(name)(*args)


# Python looks these up on the class. Any other operator raises, which is noticed as well.
for _name in ("bool", "eq", "ne", "lt", "le", "gt", "ge", "hash", "index", "format", "repr"):
    setattr(Tripwire, f"__{_name}__", _tripping(f"__{_name}__"))
