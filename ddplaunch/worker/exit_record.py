"""Tell the agent how the script ended, before any teardown can hang or mislead the peers."""

import os
import re
import signal
import sys
import traceback
from types import TracebackType
from typing import Any

from ddplaunch.errors import LaunchError, say
from ddplaunch.processes import OUR_FOLDER
from ddplaunch.rank import agent_pipe

_MAX_DETAIL, _MAX_SUMMARY, _MAX_FRAMES = 40_000, 500, 100
_COMMUNICATION = re.compile(
    r"gloo/transport|Connection (closed|reset) by peer|Timed out waiting|NCCL communicator was "
    r"aborted|ncclRemoteError|Watchdog caught|Ranks? [\d, ]+ failed to pass monitoredBarrier"
)


def announce(error: BaseException) -> int:
    """Returns the exit status. Where an agent reports the error, it is not printed here too."""
    record = describe(error)
    told = agent_pipe.tell(**record)
    if isinstance(error, SystemExit):
        if not told and not isinstance(error.code, int | None):
            print(error.code, file=sys.stderr)
    elif isinstance(error, LaunchError):
        if not told:
            say(f"error: {error}")
    else:
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
        if not told or sys.excepthook is not sys.__excepthook__:
            sys.excepthook(type(error), error, error.__traceback__)
    return int(record["status"])


def describe(error: BaseException) -> dict[str, Any]:
    _drop_our_frames(error)
    # A collective in a `finally` block fails too, but the error that led there is the cause.
    cause = error
    while _is_communication(cause) and cause.__context__:
        cause = cause.__context__
    if not _is_communication(cause) and _status(cause):
        error = cause
    steps = list(traceback.walk_tb(error.__traceback__))[-_MAX_FRAMES:]
    frames = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in steps]
    if isinstance(error, LaunchError):  # torch may stand between the script and a check of ours
        frames = [frame for frame in frames if "/torch/" not in frame[0]]
    where = f" at {os.path.basename(frames[-1][0])}:{frames[-1][1]}" if frames else ""
    status, detail = _status(error), ""
    if status == 0:
        kind, summary = "returned", ""
    elif isinstance(error, SystemExit):
        text = "" if isinstance(error.code, int) else f": {error.code}"
        kind, summary = "exit", f"exited with status {status}{where}{text}"
    elif isinstance(error, KeyboardInterrupt):
        kind, summary = "signal", f"was interrupted{where}"
    elif isinstance(error, LaunchError):
        kind, summary = "refused", f"stopped{where}: {error}"
    else:
        kind = "communication" if _is_communication(error) else "error"
        detail = "".join(traceback.format_exception(error)).rstrip()
        lines = traceback.format_exception_only(error)
        text = next((line for line in lines if not line.startswith(" ")), lines[-1])
        summary = f"raised {text.splitlines()[0]}"[:_MAX_SUMMARY]
    if len(detail) > _MAX_DETAIL:
        detail = f"{detail[: _MAX_DETAIL // 2]}\n...\n{detail[-_MAX_DETAIL // 2 :]}"
    summary = " ".join(summary[: 4 * _MAX_SUMMARY].splitlines())
    return {"kind": kind, "status": status, "summary": summary, "detail": detail, "frames": frames}


def _status(error: BaseException) -> int:
    if isinstance(error, SystemExit):
        return (error.code or 0) % 256 if isinstance(error.code, int | None) else 1
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    return error.status if isinstance(error, LaunchError) else 1


def _is_communication(error: BaseException) -> bool:
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if kinds & {"DistNetworkError", "DistStoreError", "PeerGone"}:
        return True
    return "RuntimeError" in kinds and bool(_COMMUNICATION.search(str(error)))


def _drop_our_frames(error: BaseException) -> None:
    kept: TracebackType | None = None
    steps, step = [], error.__traceback__
    while step:
        steps.append(step)
        step = step.tb_next
    for step in reversed(steps):
        file = step.tb_frame.f_code.co_filename
        if not file.startswith((OUR_FOLDER, "<frozen runpy>")) and not file.endswith("/runpy.py"):
            kept = TracebackType(kept, step.tb_frame, step.tb_lasti, step.tb_lineno)
    error.__traceback__ = kept
