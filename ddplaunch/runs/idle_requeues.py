"""Count a run's requeues in a row that brought no progress. A file exists only while some have."""

import contextlib
import os
from pathlib import Path

LIMIT = 3


def _path(run_id: str) -> Path:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "ddplaunch", "idle-requeues", run_id)


def count(run_id: str, requeues: int, idle: bool) -> int:
    """How many starts in a row have been idle, this one included."""
    path, before = _path(run_id), 0
    with contextlib.suppress(OSError, ValueError):
        last_requeues, in_a_row = map(int, path.read_text().split())
        before = in_a_row if last_requeues == requeues - 1 else 0
        path.unlink()
    with contextlib.suppress(OSError):  # then --max-requeues is the only bound
        if idle and before + 1 < LIMIT:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{requeues} {before + 1}\n")
    return before + 1 if idle else 0
