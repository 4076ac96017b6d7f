"""How one rank ended, from what it said and what was seen of it."""

import re
import signal
from collections.abc import Mapping
from typing import Any, NamedTuple

from ddplaunch.lead.stack_groups import Frames, as_traceback, parse_dump

_WATCHDOG = re.compile(r".*(Watchdog caught collective operation timeout|ncclRemoteError).*")
_LAST_WORDS = re.compile(r"(?m)^\s*(?:what\(\):\s*|(?=.*(?:Assertion.*failed|Fatal error)))(.+)$")


class RankExit(NamedTuple):
    """`kind` is one of:

    returned       the script ran to its end
    error          an exception of its own
    refused        an error of ours, which a restart would only repeat
    exit           a status other than 0
    signal         killed, or interrupted
    communication  an error that follows from what another rank did
    stopped        we ended it
    """

    rank: int
    kind: str
    status: int = 0
    summary: str = ""  # completes "rank 3 on gpu09 ..."
    detail: str = ""
    frames: Frames = ()

    @classmethod
    def of_record(cls, rank: int, record: Mapping[str, Any]) -> "RankExit":
        return cls(rank, **{name: record[name] for name in cls._fields if name in record})


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def exit_of_code(
    rank: int, code: int, dump: str, stderr_tail: str, out_of_memory: bool
) -> RankExit:
    """For a rank that left without a word. A negative `code` is a signal's number."""
    if code == 0:
        return RankExit(rank, "returned")
    last_lines = "\n".join(stderr_tail.splitlines()[-12:])
    if code > 0:
        return RankExit(rank, "exit", code, f"exited with status {code}", last_lines)
    # A script that enables faulthandler itself sends the dump to standard error.
    frames = parse_dump(dump or stderr_tail.partition("Fatal Python error")[2])
    summary, status = f"was killed by {signal_name(-code)}", 128 - code
    if -code == signal.SIGABRT and (watchdog := _WATCHDOG.search(stderr_tail)):
        detail = f"{as_traceback(frames)}\n{watchdog[0]}".strip()
        return RankExit(
            rank, "communication", status, "was aborted by NCCL's watchdog", detail, frames
        )
    if -code == signal.SIGKILL and out_of_memory:
        summary += " from the out-of-memory killer"
    last_words = _LAST_WORDS.findall(stderr_tail)[-1:] if -code == signal.SIGABRT else []
    detail = "\n".join([as_traceback(frames), *last_words]).strip()
    return RankExit(rank, "signal", status, summary, detail, frames)
