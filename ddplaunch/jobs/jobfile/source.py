"""Keep each value as it was typed, with its place in a file or on the command line."""

import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import NamedTuple

from ddplaunch.base.errors import UsageError
from ddplaunch.jobs.jobfile import units


class Node(NamedTuple):
    """A node is text, a list, or a mapping. A mapping is pairs, so a repeated key still shows."""

    where: str
    value: "str | list[Node] | tuple[tuple[str, Node], ...]"
    null: bool = False

    def error(self, message: str) -> UsageError:
        return UsageError(f"{self.where}: {message}")

    def text(self, name: str) -> str:
        if not isinstance(self.value, str):
            raise self.error(
                f"{name} takes text, not {self._kind()}. "
                "Give one value, in quotes if it holds brackets, braces or a colon."
            )
        # U+DC80 to U+DCFF stand for bytes of the command line, and are written back as such.
        if bad := re.search("[\0\ud800-\udc7f\udd00-\udfff]", self.value):
            raise self.error(f"{name} holds {bad[0]!r}, which no program can be given. Remove it.")
        return self.value

    def path(self, name: str) -> str:
        if not self.text(name):
            raise self.error(f"{name} is empty. Give a path.")
        return units.path(self.text(name))

    def texts(self, name: str) -> list[str]:
        """Return the items of a list. A lone value counts as a list of one."""
        if isinstance(self.value, tuple):
            raise self.error(f"{name} takes a list, not a mapping. Write it as [first, second].")
        items = self.value if isinstance(self.value, list) else [self]
        return [item.text(f"an item of {name}") for item in items]

    def fields(self, name: str, spell: Callable[[str], str] = str) -> "dict[str, Node]":
        """Return a mapping's entries, under the keys that `spell` makes of the typed ones."""
        if self.null:
            return {}
        if not isinstance(self.value, tuple):
            raise self.error(f"{name} takes a mapping, not {self._kind()}. Write `key: value`.")
        fields: dict[str, Node] = {}
        for key, node in self.value:
            if first := fields.get(spell(key)):
                raise node.error(f"{key} is already set at {first.where}. Keep one of the two.")
            fields[spell(key)] = node
        return fields

    def _kind(self) -> str:
        return {str: "text", list: "a list", tuple: "a mapping"}[type(self.value)]


def dashed(key: str) -> str:
    """Spell `CPUS_PER_GPU`, `cpus per gpu` and `--cpus-per-gpu` as the same key."""
    return re.sub("[_ ]", "-", key.strip().lower()).lstrip("-")


def suggest(word: str, known: Iterable[str], otherwise: str = "", cutoff: float = 0.6) -> str:
    close = get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f"Did you mean {close[0]}?" if close else otherwise
