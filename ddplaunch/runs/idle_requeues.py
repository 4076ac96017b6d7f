"""Count a run's requeues in a row that brought no progress. A file exists only while some have."""

import contextlib
from pathlib import Path

from ddplaunch.runs.state import make_folder, state_path, write_file

LIMIT = 3


def count(run_id: str, requeues: int, idle: bool) -> int:
    """How many starts in a row have been idle, this one included."""
    path, before = Path(state_path("idle-requeues", run_id)), 0
    with contextlib.suppress(OSError, ValueError):
        last_requeues, in_a_row = map(int, path.read_text().split())
        before = in_a_row if last_requeues == requeues - 1 else 0
        path.unlink()
    with contextlib.suppress(OSError):  # then --max-requeues is the only bound
        if idle and before + 1 < LIMIT:
            make_folder(str(path.parent))
            write_file(str(path), f"{requeues} {before + 1}\n")
    return before + 1 if idle else 0
