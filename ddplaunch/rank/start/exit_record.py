"""Tell the agent how the script ended, before any teardown can hang or mislead the peers."""

import opcode
import os
import re
import signal
import sys
import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from ddplaunch.base.errors import LaunchError, say
from ddplaunch.base.processes import OUR_FOLDER
from ddplaunch.comms.protocol import ExitKind, Frames, RankExit
from ddplaunch.comms.stacks import is_ours, without_ours
from ddplaunch.detect.torch_facts import COMMUNICATION_ERROR, TIMEOUT_ERROR
from ddplaunch.rank import agent_pipe
from ddplaunch.rank.hooks import excepthook

_MAX_DETAIL, _MAX_SUMMARY, _MAX_FRAMES = 40_000, 500, 100
# Anyone may use these words, so they count only from inside torch.distributed.
_VAGUE_COMMUNICATION = r"Connection (closed|reset) by peer|Broken pipe|[Tt]imed out|[Tt]imeout in"
MISTAKES = (TypeError, AttributeError, NameError, ImportError, LookupError)
_NO_ERRORS = (StopIteration, StopAsyncIteration, GeneratorExit)


def announce(error: BaseException) -> int:
    """Report how the script ended, and return the exit status.

    Where an agent reports the error, it is not printed here too.
    """
    exit = describe(error)
    told = agent_pipe.tell(exit)
    if isinstance(error, SystemExit):
        if not told and not isinstance(error.code, int | None):
            print(error.code, file=sys.stderr)
    elif isinstance(error, LaunchError):
        if not told:
            say(f"error: {error}")
    else:
        if not exit.in_our_code:
            _drop_our_frames(error)
        excepthook.report_uncaught(error, is_shown=told)
    return exit.status


def describe(error: BaseException) -> RankExit:
    """Describe the exit of a rank that ends with `error`. The agent fills in its number."""
    status = _status(error)
    if status == 0:
        return RankExit(0, "returned")
    chain = list(_chain(error, set()))
    lost_peers = [each for each in chain if _is_communication(each)]
    if not lost_peers or isinstance(error, KeyboardInterrupt):
        return _describe_own_error(error)
    first = lost_peers[-1]
    # A collective in a `finally` block fails too, but the error that led there may be the cause.
    behind = next((each for each in _chain(first, set()) if each not in lost_peers), None)
    return RankExit(
        rank=0,
        kind="communication",
        status=status,
        summary=f"raised {_headline(first)}",
        detail=_detail(error),
        frames=_frames(first),
        timed_out=any(re.search(TIMEOUT_ERROR, _headline(each)) for each in lost_peers),
        pending=describe_handled(behind) if behind else None,
    )


def describe_handled(error: BaseException) -> RankExit | None:
    """Describe an exception that the script is still handling, or return None if no error."""
    return None if isinstance(error, _NO_ERRORS) or not _status(error) else describe(error)


def _describe_own_error(error: BaseException) -> RankExit:
    frames, detail, cause = _frames(error), "", None
    if isinstance(error, LaunchError):  # torch may stand between the script and a check of ours.
        frames = [frame for frame in frames if "/torch/" not in frame[0]]
    where = f" at {os.path.basename(frames[-1][0])}:{frames[-1][1]}" if frames else ""
    kind: ExitKind
    if isinstance(error, SystemExit):
        text = "" if isinstance(error.code, int) else f": {error.code}"
        kind, summary = "exit", f"exited with status {_status(error)}{where}{text}"
        if isinstance(context := error.__context__, Exception) and (
            cause := describe_handled(context)
        ):
            summary, detail = f"{summary}, after {_headline(context)}", cause.detail
    elif isinstance(error, KeyboardInterrupt):
        kind, summary = "signal", f"was interrupted{where}"
    elif isinstance(error, LaunchError):
        kind, summary = "refused", f"stopped{where}: {error}"
    else:
        inside = ", inside ddplaunch" if _arose_in_our_code(error) else ""
        kind, summary, detail = "error", f"raised {_headline(error)}{inside}", _detail(error)
    summary = " ".join(summary[: 4 * _MAX_SUMMARY].splitlines())
    exit = RankExit(0, kind, _status(error), summary, detail, frames, pending=cause)
    return exit._replace(in_our_code=_arose_in_our_code(error))


def _arose_in_our_code(error: BaseException) -> bool:
    """Tell whether a programming error was raised by a line of ours, or during our set-up."""
    files = [step.tb_frame.f_code.co_filename for step in _steps(error)]
    if not isinstance(error, MISTAKES) or not files:
        return False
    return files[-1].startswith(OUR_FOLDER) or f"{OUR_FOLDER}rank/start/set_up.py" in files


def _chain(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    """Yield the error, and then all its group members, causes and contexts."""
    if error is not None and id(error) not in seen and len(seen) < _MAX_FRAMES:
        seen.add(id(error))
        yield error
        is_group = "BaseExceptionGroup" in _kinds(error)
        members = getattr(error, "exceptions", ()) if is_group else ()
        for behind in (*members, error.__cause__, error.__context__):
            yield from _chain(behind, seen)


def _kinds(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def _steps(error: BaseException) -> list[TracebackType]:
    steps, step = [], error.__traceback__
    while step:
        steps.append(step)
        step = step.tb_next
    return steps


def _is_communication(error: BaseException) -> bool:
    """Tell whether an error is a failure to communicate with another rank.

    Its origin counts too, since a script's own error may have any wording.
    """
    if _kinds(error) & {"DistNetworkError", "DistStoreError", "PeerGone"}:
        return True
    if not isinstance(error, RuntimeError) or not (steps := _steps(error)):
        return False
    code, text = steps[-1].tb_frame.f_code, "".join(traceback.format_exception_only(error))
    by_raise = opcode.opname[code.co_code[steps[-1].tb_lasti]] == "RAISE_VARARGS"
    if by_raise and "/torch/" not in code.co_filename and "DistBackendError" not in _kinds(error):
        return False
    vague = "/torch/distributed/" in code.co_filename and re.search(_VAGUE_COMMUNICATION, text)
    return bool(vague or re.search(COMMUNICATION_ERROR, text))


def _status(error: BaseException) -> int:
    if "SIGTERMException" in _kinds(error):  # Lightning's exception would pass for a success.
        return 128 + signal.SIGTERM
    if isinstance(error, SystemExit):
        return (error.code or 0) % 256 if isinstance(error.code, int | None) else 1
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    return error.status if isinstance(error, LaunchError) else 1


def _frames(error: BaseException) -> Frames:
    steps = traceback.walk_tb(error.__traceback__)
    frames = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in steps]
    return without_ours(frames)[-_MAX_FRAMES:]


def _headline(error: BaseException) -> str:
    """Return the type and the message's first line, and the next if the first ends in a colon."""
    parts = traceback.format_exception_only(error)
    text = next((part for part in parts if not part.startswith(" ")), parts[-1])
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return " ".join(lines[: 2 if lines[0].endswith(":") else 1])[:_MAX_SUMMARY]


def _detail(error: BaseException) -> str:
    whole = traceback.TracebackException.from_exception(error)
    pending: list[Any] = [] if _arose_in_our_code(error) else [whole]
    while pending:
        if part := pending.pop():
            part.stack[:] = [frame for frame in part.stack if not is_ours(frame.filename)]
            pending += [
                part.__cause__,
                part.__context__,
                *(getattr(part, "exceptions", None) or ()),
            ]
    detail = "".join(whole.format()).rstrip()
    if len(detail) > _MAX_DETAIL:
        detail = f"{detail[: _MAX_DETAIL // 2]}\n...\n{detail[-_MAX_DETAIL // 2 :]}"
    return detail


def _drop_our_frames(error: BaseException) -> None:
    kept: TracebackType | None = None
    for step in reversed(_steps(error)):
        if not is_ours(step.tb_frame.f_code.co_filename):
            kept = TracebackType(kept, step.tb_frame, step.tb_lasti, step.tb_lineno)
    error.__traceback__ = kept
