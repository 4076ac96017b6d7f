"""This module works out how a rank ended, where the rank has not reported that in full."""

import re
import signal

from ddplaunch.base.processes import exit_status, signal_name
from ddplaunch.comms.protocol import RankExit, RankStack
from ddplaunch.comms.stacks import as_traceback, parse_dump, without_ours
from ddplaunch.detect.torch_facts import COMMUNICATION_ERROR, TIMEOUT_ERROR

_WATCHDOG = re.compile(r".*(Watchdog caught collective operation timeout|ncclRemoteError).*")
_ABORT_MESSAGE = re.compile(
    r"(?m)^\s*(?:what\(\):\s*|(?=.*(?:Assertion.*failed|Fatal error)))(.+)$"
)
_EXCEPTION = re.compile(r"(?m)^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception|PeerGone): .*)$")
_DUMPED = (
    signal.SIGSEGV,
    signal.SIGFPE,
    signal.SIGABRT,
    signal.SIGBUS,
    signal.SIGILL,
    signal.SIGTERM,
)
_LAST_LINES, _SUMMARY_LENGTH = 12, 500


def _last_lines(stderr_tail: str) -> str:
    return "\n".join(stderr_tail.splitlines()[-_LAST_LINES:])


def in_light_of_output(exit: RankExit, stderr_tail: str) -> RankExit:
    """Turn a bare exit status into a communication error, if the last exception printed is one."""
    if exit.kind != "exit" or exit.pending:
        return exit
    last_lines = _last_lines(stderr_tail)
    for line in _EXCEPTION.findall(last_lines)[-1:]:
        if re.search(COMMUNICATION_ERROR, line):
            return exit._replace(
                kind="communication",
                summary=f"{exit.summary}, after {line}"[:_SUMMARY_LENGTH],
                detail=last_lines,
                timed_out=bool(re.search(TIMEOUT_ERROR, line)),
            )
    return exit


def nccl_victim(stack: RankStack, stderr_tail: str) -> RankExit | None:
    """Return a communication error if NCCL's watchdog has reported one for this rank.

    The stack cannot show this: NCCL's calls return at once, so a rank may wait at any line.
    """
    if not (watchdog := _WATCHDOG.search(stderr_tail)):
        return None
    summary, frames = "was reported by NCCL's watchdog", without_ours(stack.frames)
    return RankExit(
        rank=stack.rank,
        kind="communication",
        status=128 + signal.SIGABRT,
        summary=summary,
        detail=watchdog[0],
        frames=frames,
        timed_out="timeout" in watchdog[1],
    )


def exit_of_code(
    rank: int, code: int, dump: str, stderr_tail: str, out_of_memory: bool
) -> RankExit:
    """Describe the exit of a rank that reported none. A negative `code` is a signal's number."""
    if code == 0:
        return RankExit(rank, "returned")
    if code > 0:
        exit = RankExit(rank, "exit", code, f"exited with status {code}", _last_lines(stderr_tail))
        return in_light_of_output(exit, stderr_tail)
    # A script that enables faulthandler itself sends the dump to standard error.
    dump = dump or stderr_tail.partition("Fatal Python error")[2]
    frames = without_ours(parse_dump(dump)) if -code in _DUMPED else ()
    summary, status = f"was killed by {signal_name(-code)}", exit_status(code)
    if -code == signal.SIGABRT and (watchdog := _WATCHDOG.search(stderr_tail)):
        detail = f"{as_traceback(frames)}\n{watchdog[0]}".strip()
        summary, timed_out = "was aborted by NCCL's watchdog", "timeout" in watchdog[1]
        return RankExit(rank, "communication", status, summary, detail, frames, timed_out)
    out_of_memory &= -code == signal.SIGKILL
    if out_of_memory:
        summary += " from the out-of-memory killer"
    abort_message = _ABORT_MESSAGE.findall(stderr_tail)[-1:] if -code == signal.SIGABRT else []
    detail = "\n".join([as_traceback(frames), *abort_message]).strip()
    return RankExit(rank, "signal", status, summary, detail, frames, out_of_memory=out_of_memory)
