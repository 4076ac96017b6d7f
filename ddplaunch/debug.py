"""Debug lines, which --debug or DDPLAUNCH_DEBUG=1 turns on.

They do not go through `logging`, because in a rank that belongs to the script. Its handlers would
show our lines, and logging from a thread of ours would add that thread to `threading`'s list.
"""

import contextlib
import os
from collections.abc import Iterator

_enabled = os.environ.get("DDPLAUNCH_DEBUG", "").lower() in ("1", "true", "yes", "on")


def enable() -> None:
    global _enabled
    _enabled = True


def debug(text: str) -> None:
    if _enabled:
        with contextlib.suppress(OSError):  # There is nowhere left to report this one.
            os.write(2, f"ddplaunch: debug: {text}\n".encode(errors="backslashreplace"))


@contextlib.contextmanager
def ignoring(*kinds: type[BaseException]) -> Iterator[None]:
    """Go on after an error of one of these kinds, with a debug line that says where it arose."""
    try:
        yield
    except kinds as error:
        if step := error.__traceback__ and error.__traceback__.tb_next:
            file = os.path.basename(step.tb_frame.f_code.co_filename)
            debug(f"ignored {error!r} at {file}:{step.tb_lineno}")
