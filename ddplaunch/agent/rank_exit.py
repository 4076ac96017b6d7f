"""This module works out how a rank ended, where the rank has not reported that in full."""

import re
import signal
import time

from ddplaunch.base.processes import exit_status, signal_name
from ddplaunch.base.ranges import counted
from ddplaunch.comms.protocol import Frames, GpuUse, RankExit, RankStack
from ddplaunch.comms.stacks import as_traceback, parse_dump, without_ours
from ddplaunch.detect.torch_facts import (
    COMMUNICATION_ERROR,
    GPU_FAULT,
    GPU_MISSING,
    TIMEOUT_ERROR,
    WATCHDOG_LOST_PEER,
    WATCHDOG_TIMEOUT,
    WATCHDOG_WILL_ABORT,
)

_WATCHDOG = re.compile(rf"(?m)^.*(?:({WATCHDOG_TIMEOUT})|{WATCHDOG_LOST_PEER}).*")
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
_FATAL = "Fatal Python error"
_LAST_LINES, _SUMMARY_LENGTH = 12, 500


def _last_lines(stderr_tail: str) -> str:
    return "\n".join(stderr_tail.splitlines()[-_LAST_LINES:])


def in_light_of_output(exit: RankExit, stderr_tail: str) -> RankExit:
    """Turn a bare exit status into a communication error, if the last exception printed is one."""
    if exit.kind != "exit" or exit.pending:
        return exit
    return _printed_victim(exit, stderr_tail) or exit


def _printed_victim(exit: RankExit, stderr_tail: str) -> RankExit | None:
    last_lines = _last_lines(stderr_tail)
    for line in _EXCEPTION.findall(last_lines)[-1:]:
        if re.search(COMMUNICATION_ERROR, line):
            return exit._replace(
                kind="communication",
                summary=f"{exit.summary}, after {line}"[:_SUMMARY_LENGTH],
                detail=last_lines,
                timed_out=bool(re.search(TIMEOUT_ERROR, line)),
            )
    return None


def in_light_of_gpu(exit: RankExit, stderr_tail: str, gpus: GpuUse) -> RankExit:
    """Turn a failure into the node's fault, if CUDA has said that the GPU is broken or missing."""
    if exit.kind in ("returned", "stopped") or not gpus.names:
        return exit
    # A traceback's indented lines are the script's source, which may hold any words.
    messages = [line for line in exit.detail.splitlines() if not line.startswith(" ")]
    aborted = exit.status == 128 + signal.SIGABRT
    text = stderr_tail if aborted else "\n".join([exit.summary, *messages])
    pattern = GPU_FAULT if gpus.found_only is None else f"{GPU_FAULT}|{GPU_MISSING}"
    if not (errors := re.findall(pattern, text)):
        return exit
    # An error of ours has its advice after CUDA's words.
    summary = (
        f"could not use GPU {' or '.join(gpus.names)}: {errors[-1].partition('. ')[0].strip()}"
    )
    if gpus.found_only is not None:
        summary += f"; torch sees {counted(gpus.found_only, 'GPU')} there"
    return exit._replace(kind="device", summary=summary, timed_out=False)


def announces_abort(text: str) -> bool:
    """Tell whether NCCL has said, in this minute or the last, that it will abort a rank."""
    # torch writes the month with no leading zero.
    minutes = [time.strftime("%-m%d %H:%M", time.localtime(time.time() - ago)) for ago in (0, 60)]
    return any(minute in minutes for minute in re.findall(WATCHDOG_WILL_ABORT, text))


def never_connected(rank: int, frames: Frames) -> RankExit:
    summary = "timed out in its first collective, in which NCCL connects"
    return RankExit(rank, "communication", 1, summary, as_traceback(frames), frames, timed_out=True)


def error_behind(stack: RankStack, exit: RankExit | None, stderr_tail: str) -> RankExit | None:
    """Return the error that a rank had met when its stack was taken, if any.

    A rank that has lost its peers may stand anywhere by then, such as in a slow exit handler.
    """
    raised = exit if exit and exit.kind == "communication" else None
    printed = _printed_victim(RankExit(stack.rank, "exit", 1, "went on"), stderr_tail)
    return _nccl_victim(stack, stderr_tail) or raised or stack.handling or printed


def _nccl_victim(stack: RankStack, stderr_tail: str) -> RankExit | None:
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
        timed_out=bool(watchdog[1]),
    )


def crashed_in_dump(dump: str, stderr_tail: str) -> bool:
    """Tell whether a crash came while faulthandler printed a stack. It then prints no other."""
    _, fatal, rest = (dump if _FATAL in dump else stderr_tail).rpartition(_FATAL)
    return bool(dump and fatal) and not dump.startswith(_FATAL) and not parse_dump(rest)


def last_frames(code: int, dump: str, stderr_tail: str) -> Frames:
    """Return the stack that faulthandler has printed, if the rank died of such a signal."""
    # A script that enables faulthandler itself sends the dump to standard error.
    dump = dump or stderr_tail.partition(_FATAL)[2]
    return without_ours(parse_dump(dump)) if -code in _DUMPED else ()


def exit_of_code(
    rank: int, code: int, frames: Frames, stderr_tail: str, out_of_memory: bool = False
) -> RankExit:
    """Describe the exit of a rank that reported none. A negative `code` is a signal's number."""
    if code == 0:
        return RankExit(rank, "returned")
    if code > 0:
        exit = RankExit(rank, "exit", code, f"exited with status {code}", _last_lines(stderr_tail))
        return in_light_of_output(exit, stderr_tail)
    summary, status = f"was killed by {signal_name(-code)}", exit_status(code)
    if -code == signal.SIGABRT and (watchdog := _WATCHDOG.search(stderr_tail)):
        detail = f"{as_traceback(frames)}\n{watchdog[0]}".strip()
        summary, timed_out = "was aborted by NCCL's watchdog", bool(watchdog[1])
        return RankExit(rank, "communication", status, summary, detail, frames, timed_out)
    out_of_memory &= -code == signal.SIGKILL
    if out_of_memory:
        summary += " from the out-of-memory killer"
    abort_message = _ABORT_MESSAGE.findall(stderr_tail)[-1:] if -code == signal.SIGABRT else []
    detail = "\n".join([as_traceback(frames), *abort_message]).strip()
    return RankExit(rank, "signal", status, summary, detail, frames, out_of_memory=out_of_memory)
