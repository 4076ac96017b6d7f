"""A rank's one-way line to its agent, where it has one."""

import faulthandler
import json
import os
import threading

from ddplaunch.processes import STACK_SIGNAL

_records: tuple[int, int] | None = None  # the rank's pid, and the descriptor
_lock = threading.Lock()


def connect(records: int, dumps: int) -> None:
    global _records
    for descriptor in (records, dumps):
        os.set_inheritable(descriptor, False)
    _records = os.getpid(), records
    faulthandler.enable(dumps)
    faulthandler.register(STACK_SIGNAL, dumps)


def is_connected() -> bool:
    """A rank's own children never speak for it."""
    return _records is not None and _records[0] == os.getpid()


def tell(kind: str, **fields: object) -> bool:
    """False if no agent hears it."""
    if _records is None or not is_connected():
        return False
    try:
        with _lock, open(_records[1], "wb", closefd=False) as pipe:
            pipe.write(json.dumps({"kind": kind, **fields}).encode() + b"\n")
    except OSError:
        return False
    return True
