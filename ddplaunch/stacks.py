"""One stack: read from faulthandler's dump, cleared of our frames, and written out."""

import re
import sys
import threading
import traceback

from ddplaunch.processes import OUR_FOLDER
from ddplaunch.protocol import Frames

WORKER_LOOP = "_worker_loop"  # where a DataLoader worker's own frames begin
_MAX_FRAMES = 100
_COLLECTIVES = "/distributed_c10d.py"
_WAITS = (_COLLECTIVES, f"{OUR_FOLDER}rank/stores.py", f"{OUR_FOLDER}rank/messages.py")
_SAVES = ("/torch/serialization.py", "/torch/distributed/checkpoint/", "/safetensors/")


def parse_dump(text: str) -> Frames:
    """The main thread's frames, which faulthandler prints last and innermost first."""
    main_thread = re.split(r"(?m)^(?:Current thread|Thread|Stack) .*:$", text)[-1]
    found = re.findall(r'(?m)^  File "(.*)", line (\d+) in (.*)$', main_thread)
    return [[_unescaped(file), int(line), _unescaped(name)] for file, line, name in found[::-1]]


def _unescaped(text: str) -> str:
    escape = r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})"
    return re.sub(escape, lambda match: chr(int(match[1][1:], 16)), text)


def main_thread_frames() -> Frames:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    steps = list(traceback.walk_stack(frame))[:_MAX_FRAMES] if frame else []
    return [[each.f_code.co_filename, line, each.f_code.co_name] for each, line in steps[::-1]]


def is_ours(file: str) -> bool:
    """The frames that run the script are no part of its story."""
    return file.startswith((OUR_FOLDER, "<frozen runpy>")) or file.endswith("/runpy.py")


def without_ours(frames: Frames) -> Frames:
    return [frame for frame in frames if not is_ours(frame[0])]


def waits_for_peers(frames: Frames) -> bool:
    return bool(frames) and frames[-1][0].endswith(_WAITS)


def is_saving(frames: Frames) -> bool:
    saves = (*_SAVES, f"{OUR_FOLDER}rank/checkpoints.py")
    return any(part in frame[0] for frame in frames for part in saves)


def as_traceback(frames: Frames) -> str:
    lines = [f'  File "{file}", line {line}, in {name}' for file, line, name in frames]
    return "\n".join(["Python stack (most recent call last):", *lines]) if lines else ""
