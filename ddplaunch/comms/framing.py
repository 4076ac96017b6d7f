"""Carry through srun what it would damage: long lines, unfinished lines and the final report.

Slurm forwards whole lines of up to 1,024 bytes, so those pass as they are. Anything else is cut
into short lines of the form `TAG KIND BASE64`, which the outer launcher joins again.
"""

import binascii
import os
import re
import sys
from collections.abc import Iterator, Mapping

from ddplaunch.base import wire
from ddplaunch.base.errors import LaunchError
from ddplaunch.base.processes import FRAMES_VARIABLE
from ddplaunch.report.result import NodesLost, RunResult

_LONGEST_LINE = 1000
_PIECE_BYTES = 690
_ANY_NODE = 1 << 30  # This is above every real node, since the lowest node's result counts.
_MORE, _OUTPUT, _RESULT = b"+", b"o", b"!"


def make_tag(mark: str, node: int) -> bytes:
    return f"\x1e{mark}.{node}".encode()


def _frames(data: bytes, tag: bytes, kind: bytes) -> bytes:
    lines = []
    for start in range(0, len(data) or 1, _PIECE_BYTES):
        end = start + _PIECE_BYTES
        encoded = binascii.b2a_base64(data[start:end])
        lines.append(b" ".join([tag, _MORE if end < len(data) else kind, encoded]))
    return b"".join(lines)


def passes_whole(data: bytes) -> bool:
    """Tell whether srun would forward `data` undamaged."""
    return data.endswith(b"\n") and max(map(len, data.split(b"\n"))) <= _LONGEST_LINE


def pack(data: bytes, tag: bytes) -> bytes:
    return _frames(data, tag, _OUTPUT)


def pack_result(result: RunResult | NodesLost, tag: bytes) -> bytes:
    return _frames(wire.encode(result), tag, _RESULT)


def hand_over_error(error: LaunchError, env: Mapping[str, str]) -> bool:
    """Pass an error to the outer launcher, if any, before this process knows its node."""
    if mark := env.get(FRAMES_VARIABLE):
        tag = make_tag(mark, _ANY_NODE + int.from_bytes(os.urandom(3), "big"))
        sys.stderr.buffer.write(pack_result(RunResult.of_error(error), tag))
        sys.stderr.flush()
    return bool(mark)


class Unpacker:
    """A reader of srun's output that joins frames into the data that was packed."""

    def __init__(self, mark: str) -> None:
        # Anything before the tag is a label that srun added.
        self._frame = re.compile(rb"(?m)^.*\x1e%s\.(\d+) (.) ([\w+/=]*)\n" % mark.encode())
        self._pieces: dict[int, list[bytes]] = {}
        self._unfinished = b""

    def feed(self, data: bytes) -> Iterator[tuple[int | None, bytes | RunResult | NodesLost]]:
        """Yield each piece with its node, which is None for plain lines. No `data` is the end."""
        held = self._unfinished + data
        end = held.rfind(b"\n") + 1 if data else len(held)
        lines, self._unfinished = held[:end], held[end:]
        done = 0
        for match in self._frame.finditer(lines) if b"\x1e" in lines else ():
            if match.start() > done:
                yield None, lines[done : match.start()]
            done, node = match.end(), int(match[1])
            self._pieces.setdefault(node, []).append(binascii.a2b_base64(match[3]))
            if match[2] != _MORE:
                whole = b"".join(self._pieces.pop(node))
                yield node, wire.decode(whole) if match[2] == _RESULT else whole
        if done < len(lines):
            yield None, lines[done:]
