"""Read a Python stack, remove our frames from it, classify it and format it."""

import itertools
import re
import sys
import threading
from collections.abc import Sequence
from operator import attrgetter, methodcaller
from types import CodeType

from ddplaunch.base.processes import OUR_FOLDER
from ddplaunch.comms.protocol import Frames

WORKER_LOOP = "_worker_loop"  # where a DataLoader worker's own frames begin
_MAX_FRAMES = 100
_COLLECTIVES = "/distributed_c10d.py"
_WAITS = (_COLLECTIVES, f"{OUR_FOLDER}rank/api/stores.py", f"{OUR_FOLDER}rank/api/messages.py")
_MAY_WAIT = ("/torch/autograd/", "/torch/distributed/", "/torch/nn/parallel/", "/torch/_ops.py")
_SAVES = (
    "/torch/serialization.py",
    "/torch/distributed/checkpoint/",
    "/safetensors/",
    "/rank/saves/",
)
# These are the frameworks' names, which scripts use for their own functions too.
_SAVING_FUNCTIONS = ("save_checkpoint", "_save_checkpoint", "save_pretrained", "save_state")


def parse_dump(text: str) -> Frames:
    """Return the main thread's frames, which faulthandler prints last and innermost first."""
    main_thread = re.split(r"(?m)^(?:Current thread|Thread|Stack) .*:$", text)[-1]
    found = re.findall(r'(?m)^  File "(.*)", line (\d+) in (.*)$', main_thread)
    return [[_unescaped(file), int(line), _unescaped(name)] for file, line, name in found[::-1]]


def _unescaped(text: str) -> str:
    escape = r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})"
    return re.sub(escape, lambda match: chr(int(match[1][1:], 16)), text)


def main_thread_steps() -> list[tuple[CodeType, int]]:
    """Return the code and the line of each of the main thread's frames, the outermost first."""
    # These iterators run as one call of C, during which the script cannot. A frame that we held
    # while its function returned would keep that function's objects alive, and its files open.
    threads = itertools.starmap(sys._current_frames, [()])
    innermost = map(methodcaller("get", threading.main_thread().ident), threads)
    frames = itertools.accumulate(itertools.chain(innermost, itertools.repeat("f_back")), getattr)
    return list(map(attrgetter("f_code", "f_lineno"), itertools.takewhile(bool, frames)))[::-1]


def as_frames(steps: Sequence[tuple[CodeType, int]]) -> Frames:
    return [[code.co_filename, line, code.co_name] for code, line in steps[-_MAX_FRAMES:]]


def is_ours(file: str) -> bool:
    """Tell whether a file is ddplaunch's or runpy's, whose frames only run the script."""
    return file.startswith((OUR_FOLDER, "<frozen runpy>")) or file.endswith("/runpy.py")


def is_in_standard_library(file: str) -> bool:
    return bool(re.search(r"^<frozen |/lib(64)?/python3[.\d]*t?/(?!.*-packages/)", file))


def without_ours(frames: Frames) -> Frames:
    return [frame for frame in frames if not is_ours(frame[0])]


def waits_for_peers(frames: Frames) -> bool:
    return bool(frames) and frames[-1][0].endswith(_WAITS)


def may_wait_in_torch(frames: Frames) -> bool:
    """Tell whether a stack ends where DDP and FSDP wait under Gloo, as in the backward pass."""
    return bool(frames) and any(part in frames[-1][0] for part in _MAY_WAIT)


def may_be_connecting(frames: Frames) -> bool:
    """Tell whether a stack ends in a collective, as the script or DDP's constructor makes one."""
    in_call = bool(frames) and frames[-1][0].endswith((_COLLECTIVES, "/torch/distributed/utils.py"))
    return in_call and not any(frame[2] == "new_group" for frame in frames)


def is_saving(frames: Frames) -> bool:
    in_file = any(part in frame[0] for frame in frames for part in _SAVES)
    return in_file or any(frame[2] in _SAVING_FUNCTIONS for frame in frames)


def as_traceback(frames: Frames) -> str:
    lines = [f'  File "{file}", line {line}, in {name}' for file, line, name in frames]
    return "\n".join(["Python stack (most recent call last):", *lines]) if lines else ""
