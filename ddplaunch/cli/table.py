"""Print rows as a table, in which the user's text cannot steer the terminal."""

import re
import sys
from collections.abc import Iterable, Sequence

_WIDEST = 60  # One long name or value should not push all other rows aside.
_UNPRINTABLE = re.compile("\x1b\\[[0-9;]*[A-Za-z]|[\0-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(" ", text)


def table(headings: Sequence[str], cells: Iterable[Sequence[str]]) -> list[str]:
    """Lay out the rows, and leave out the columns that are empty."""
    rows = [list(map(printable, row)) for row in cells]
    columns = [column for column in zip(headings, *rows, strict=True) if any(column[1:])]
    widths = [min(max(map(len, column)), _WIDEST) for column in columns]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)]


def print_lines(lines: Iterable[str]) -> None:
    sys.stdout.buffer.write("\n".join([*lines, ""]).encode(sys.stdout.encoding, "replace"))
