"""Read YAML into nodes, within bounds. A node keeps a value as it was typed, with its place."""

import datetime
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import NamedTuple

import yaml

from ddplaunch.base.errors import UsageError
from ddplaunch.jobs.jobfile import units

_MAX_BYTES = 1_000_000
_MAX_DEPTH = 20
_NULLS = ("", "~", "null", "Null", "NULL")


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


def from_python(value: object, where: str) -> Node:
    """Return the node that YAML would give for a Python value."""
    if isinstance(value, Mapping):
        return Node(where, tuple((str(k), from_python(v, where)) for k, v in value.items()))
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return Node(where, [from_python(item, where) for item in value])
    if isinstance(value, datetime.timedelta):
        return Node(where, f"{round(value.total_seconds())}s")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return Node(where, "null", null=True) if value is None else Node(where, text)


def dashed(key: str) -> str:
    """Spell `CPUS_PER_GPU`, `cpus per gpu` and `--cpus-per-gpu` as the same key."""
    return re.sub("[_ ]", "-", key.strip().lower()).lstrip("-")


def suggest(word: str, known: Iterable[str], otherwise: str = "", cutoff: float = 0.6) -> str:
    close = get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f"Did you mean {close[0]}?" if close else otherwise


def read_document(path: str) -> Node:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > _MAX_BYTES:
        raise UsageError(f"{path} is over 1 MB, too large for a job file. Check the path.")
    try:
        return _Builder(path, yaml.parse(data, yaml.BaseLoader)).document()
    except yaml.reader.ReaderError as error:
        raise UsageError(
            f"{path} is not plain text at position {error.position} ({error.reason}). "
            "Save it as UTF-8, without control characters."
        ) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, error) from None
    except (ValueError, OverflowError):  # PyYAML hands an escape such as \U99999999 to chr().
        raise UsageError(f"{path} holds an invalid \\U escape. Use single quotes.") from None


def _syntax_error(path: str, error: yaml.MarkedYAMLError) -> UsageError:
    assert error.problem_mark and error.problem
    where = f"{path}, line {error.problem_mark.line + 1}"
    if "'\\t'" in error.problem:
        return UsageError(f"{where}: YAML allows no tab here. Use spaces.")
    # Text copied from a web page holds these, and YAML then stumbles on a later line.
    before, no_break_space, _ = (error.problem_mark.buffer or "").partition("\xa0")
    if no_break_space and (line := before.count("\n")) <= error.problem_mark.line:
        return UsageError(f"{path}, line {line + 1}: this holds a no-break space. Type it again.")
    context = ""
    if error.context_mark and error.context_mark.line != error.problem_mark.line:
        context = f" ({error.context} from line {error.context_mark.line + 1})"
    return UsageError(
        f"{where}: {error.problem}{context}. Check the indentation and the space after each "
        "colon, and put single quotes around a value that holds punctuation."
    )


class _Builder:
    """This builds nodes from the parser's events, so it stops as soon as a bound is passed."""

    def __init__(self, path: str, events: Iterator[yaml.Event]) -> None:
        self._path, self._events = path, events
        self._anchors: dict[str | None, tuple[Node, int]] = {}
        self._size = 0  # in characters, with every alias written out

    def document(self) -> Node:
        events = (event for event in self._events if isinstance(event, yaml.NodeEvent))
        roots = (self._node(event, 1) for event in events)
        filled = (root for root in roots if not root.null)
        first = next(filled, Node(self._path, ()))
        if second := next(filled, None):
            raise second.error("a second YAML document starts here. Keep one job in each file.")
        return first

    def _node(self, event: yaml.Event, depth: int) -> Node:
        assert isinstance(event, yaml.NodeEvent) and event.start_mark
        node = Node(f"{self._path}, line {event.start_mark.line + 1}", "")
        if depth > _MAX_DEPTH:
            raise node.error(f"this is nested over {_MAX_DEPTH} deep. A job file needs 4 levels.")
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event.anchor, node)
        if (tag := getattr(event, "tag", None)) not in (None, "tag:yaml.org,2002:str"):
            raise node.error(f"YAML reads {tag} as a tag. Put quotes around the value.")

        size_before = self._size
        self._size += 1
        if isinstance(event, yaml.ScalarEvent):
            self._size += len(event.value)
            null = event.value in _NULLS and not event.style and not tag
            node = Node(node.where, event.value, null)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node(node.where, self._children(depth))
        else:
            children = self._children(depth)
            # An entry is reported at its key's line, wherever its value starts.
            pairs = tuple(
                (key.text("a key"), value._replace(where=key.where))
                for key, value in zip(children[::2], children[1::2], strict=True)
            )
            node = Node(node.where, pairs)
        self._anchors[event.anchor] = node, self._size - size_before
        return node

    def _children(self, depth: int) -> list[Node]:
        children = []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            children.append(self._node(event, depth + 1))
        return children

    def _alias(self, anchor: str | None, place: Node) -> Node:
        if anchor not in self._anchors:
            raise place.error(f"YAML reads *{anchor} as an alias, of nothing. Put it in quotes.")
        node, size = self._anchors[anchor]
        self._size += size
        if self._size > _MAX_BYTES:
            raise place.error("aliases expand this file to over 1 MB. Use fewer of them.")
        return node
