"""Encode records as lines of JSON, by field name. comms/protocol.py lists the messages."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

Record = TypeVar("Record", bound=type)

_TYPE_KEY = "="  # No field or variable can have this name.
_TYPES: dict[str, type] = {}


def record(kind: Record) -> Record:
    """Register a NamedTuple, so that it can be sent between processes."""
    _TYPES[kind.__name__] = kind
    return kind


def encode(value: object) -> bytes:
    return json.dumps(_plain(value), separators=(",", ":")).encode() + b"\n"


def decode(line: bytes | str) -> Any:
    """Decode one line. Raise ValueError for a type or a field that this version does not have."""
    try:
        return json.loads(line, object_hook=_build)
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"not a record of this version: {error}") from None


def _plain(value: object) -> object:
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        fields = dict(zip(value._fields, map(_plain, value), strict=True))
        return {_TYPE_KEY: type(value).__name__, **fields}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value))  # type: ignore[call-overload]


def _build(fields: dict[str, Any]) -> object:
    return _TYPES[fields.pop(_TYPE_KEY)](**fields) if _TYPE_KEY in fields else fields


class Decoder:
    """A decoder for a stream of records that arrives in pieces."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, data: bytes) -> list[Any]:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        return list(map(decode, lines))
