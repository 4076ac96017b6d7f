"""Keep beside a packed sweep's logs which tasks have started, and how they have ended.

Each start of a task has a file, which stays empty unless the task ends for good.
"""

import hashlib
import itertools
import os
import re
from pathlib import Path
from typing import NamedTuple

from ddplaunch.base import wire
from ddplaunch.base.debug import ignoring
from ddplaunch.base.state import write_file
from ddplaunch.comms.protocol import TaskEnded


class Ledger(NamedTuple):
    folder: str
    key: str

    @classmethod
    def claim(cls, folder: str, run_id: str, requeues: int, work: object) -> "Ledger":
        """Find this launch's ledger. A job may run several sweeps, and even two that look alike."""
        digest = hashlib.sha256(ascii(work).encode()).hexdigest()[:12]
        for number in itertools.count():
            ledger = cls(folder, f"{run_id}-{digest}-{number}")
            ledger.path.mkdir(parents=True, exist_ok=True)
            with ignoring(FileExistsError):
                (ledger.path / f"job-{requeues}").touch(exist_ok=False)
                break
        return ledger

    @property
    def path(self) -> Path:
        return Path(self.folder, f".{self.key}")

    def note(self, task: int, starts: int, end: TaskEnded | None) -> None:
        self.path.mkdir(parents=True, exist_ok=True)  # Hosts may share no folder.
        write_file(f"{self.path}/{task}.{starts}", wire.encode(end).decode() if end else "")

    def starts(self) -> dict[int, int]:
        """Return how often each task has started."""
        found = filter(None, (re.fullmatch(r"(\d+)\.(\d+)", n) for n in os.listdir(self.path)))
        return dict(sorted((int(each[1]), int(each[2]) + 1) for each in found))

    def end_of(self, task: int, starts: int) -> TaskEnded | None:
        with ignoring(OSError, ValueError):
            end: TaskEnded = wire.decode((self.path / f"{task}.{starts}").read_bytes())
            return end
        return None
