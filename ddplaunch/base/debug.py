"""Write the debug lines that --debug or DDPLAUNCH_DEBUG=1 turns on.

They do not go through `logging`, because in a rank that belongs to the script. Its handlers would
show our lines, and logging from a thread of ours would add that thread to `threading`'s list.
"""

import contextlib
import os
from types import TracebackType

_enabled = os.environ.get("DDPLAUNCH_DEBUG", "").lower() in ("1", "true", "yes", "on")


def enable() -> None:
    global _enabled
    _enabled = True


def debug(text: str) -> None:
    if _enabled:
        with contextlib.suppress(OSError):  # There is nowhere left to report this one.
            os.write(2, f"ddplaunch: debug: {text}\n".encode(errors="backslashreplace"))


class ignoring:  # It is named as `contextlib.suppress` is.
    """Go on after an error of one of these kinds, with a debug line that says where it arose."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, step: TracebackType | None) -> bool:
        if step and isinstance(error, self._kinds):
            file = os.path.basename(step.tb_frame.f_code.co_filename)
            debug(f"ignored {error!r} at {file}:{step.tb_lineno}")
        return isinstance(error, self._kinds)
