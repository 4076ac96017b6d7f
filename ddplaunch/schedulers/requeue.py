"""Carry out a requeue. Every requeue goes through here, and so past the same guard."""

import concurrent.futures
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ddplaunch.base.debug import ignoring
from ddplaunch.base.options import Recovery
from ddplaunch.base.state import make_folder, state_path, write_file
from ddplaunch.base.threads import in_background
from ddplaunch.schedulers.interface import Allocation

_IDLE_LIMIT = 3
_STATE_S = 2  # for the state folder, which may hang


class Refusal(NamedTuple):
    status: int
    error: str


def carry_out(
    allocation: Allocation,
    recovery: Recovery,
    progressed: bool,
    say: Callable[[str], None],
    leave_out: Sequence[str] = (),
) -> Refusal | None:
    """Requeue the job, or return why it will not run again. This may block."""
    if count_idle_starts(allocation, recovery, idle=not progressed) >= _IDLE_LIMIT:
        error = (
            f"not requeued: the job has made no progress in {_IDLE_LIMIT} starts in a row. Check "
            "that it resumes from its checkpoints, and has the time to reach a step."
        )
        say(f"failed: {error}")
        return Refusal(1, error)
    said: list[str] = []

    def say_and_keep(text: str) -> None:
        said.append(text)
        say(text)

    status = allocation.job.requeue(recovery.max_requeues, say_and_keep, leave_out)
    return Refusal(status, said[-1]) if status else None


def count_idle_starts(allocation: Allocation, recovery: Recovery, idle: bool) -> int:
    """Note how this start went, and return how many in a row have brought no progress."""
    if recovery.requeue_on and (run_id := allocation.run_id()):
        counting = in_background(lambda: _count(run_id, allocation.requeues, idle))
        with ignoring(concurrent.futures.TimeoutError):
            return counting.result(_STATE_S)
    return 0


def _count(run_id: str, requeues: int, idle: bool) -> int:
    """Keep the count in a file while it may grow. Without one, --max-requeues is the bound."""
    path, count = Path(state_path("idle-requeues", run_id)), 1
    with ignoring(OSError, ValueError):
        last_requeues, in_a_row = map(int, path.read_text().split())
        if requeues - last_requeues in (0, 1):  # One start may be counted twice.
            count = in_a_row + requeues - last_requeues
        path.unlink()
    if idle and count < _IDLE_LIMIT:
        with ignoring(OSError):
            make_folder(str(path.parent))
            write_file(str(path), f"{requeues} {count}\n")
    return count if idle else 0
