"""Find a process's descendants. psutil gives up if any process is hidden, as under hidepid=1."""

import contextlib
import os
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    parent: int

    def command(self) -> list[str]:
        with contextlib.suppress(OSError), open(f"/proc/{self.pid}/cmdline", "rb") as file:
            return list(map(os.fsdecode, file.read().split(b"\0")[:-1]))
        return []


def live_descendants(root: int) -> list[Process]:
    children: dict[int, list[Process]] = {}
    dead = set()
    for name in filter(str.isdecimal, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as stat:
            state, parent, *_ = stat.read().rpartition(b")")[2].split()
            children.setdefault(int(parent), []).append(Process(int(name), int(parent)))
            dead |= {int(name)} if state == b"Z" else set()
    found = children.pop(root, [])
    for process in found:
        found += children.pop(process.pid, [])
    return [process for process in found if process.pid not in dead]
