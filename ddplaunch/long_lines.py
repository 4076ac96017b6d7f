"""Carry through srun what it would damage: long lines, unfinished lines and the final report.

Slurm forwards whole lines of up to 1,024 bytes, so those pass as they are. Anything else is cut
into short lines of the form `TAG KIND BASE64`, which the shell that started srun joins again.
"""

import binascii
import json
import re
from collections.abc import Iterator

from ddplaunch.runs.result import RunResult

FRAMES_VARIABLE = "DDPLAUNCH_INTERNAL_FRAMES"
_LONGEST_LINE = 1000
_PIECE_BYTES = 690
_MORE, _OUTPUT, _OUTCOME = b"+", b"o", b"!"


def make_tag(mark: str, node: int) -> bytes:
    return f"\x1e{mark}.{node}".encode()


def _frames(data: bytes, tag: bytes, kind: bytes) -> bytes:
    starts = range(0, len(data) or 1, _PIECE_BYTES)
    return b"".join(
        b"%s %s %s"
        % (
            tag,
            kind if start == starts[-1] else _MORE,
            binascii.b2a_base64(data[start : start + _PIECE_BYTES]),
        )
        for start in starts
    )


def passes_whole(data: bytes) -> bool:
    return data.endswith(b"\n") and max(map(len, data.split(b"\n"))) <= _LONGEST_LINE


def pack(data: bytes, tag: bytes) -> bytes:
    return _frames(data, tag, _OUTPUT)


def pack_outcome(outcome: RunResult, tag: bytes) -> bytes:
    return _frames(json.dumps(outcome).encode(), tag, _OUTCOME)


class Unpacker:
    def __init__(self, mark: str) -> None:
        # Anything before the tag is a label that srun added.
        self._frame = re.compile(rb"(?m)^.*\x1e%s\.(\d+) (.) ([\w+/=]*)\n" % mark.encode())
        self._pieces: dict[int, list[bytes]] = {}

    def feed(self, lines: bytes) -> Iterator[tuple[int | None, bytes | RunResult]]:
        """Yield each piece with its node, which is None for plain lines."""
        done = 0
        for match in self._frame.finditer(lines) if b"\x1e" in lines else ():
            if match.start() > done:
                yield None, lines[done : match.start()]
            done, node = match.end(), int(match[1])
            self._pieces.setdefault(node, []).append(binascii.a2b_base64(match[3]))
            if match[2] != _MORE:
                data = b"".join(self._pieces.pop(node))
                yield node, RunResult(*json.loads(data)) if match[2] == _OUTCOME else data
        if done < len(lines):
            yield None, lines[done:]
