"""The signal handlers that we set in a rank: for its stack, and for a request to stop."""

import faulthandler
import os
import signal
from types import FrameType
from typing import Any

from ddplaunch.base.debug import ignoring
from ddplaunch.base.processes import STACK_SIGNAL

stop_requested = False  # a warning or a deferred TERM has come, perhaps before anything asked


def dump_stacks_to(descriptor: int) -> None:
    """Have faulthandler say where the rank stood at a crash or at TERM, which kills as ever."""
    pid = os.getpid()

    def silence_in_child() -> None:
        if os.getppid() == pid:
            with ignoring(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor, inheritable=False)

    faulthandler.enable(descriptor)
    faulthandler.register(STACK_SIGNAL, descriptor)
    # A dump can meet a half-built frame and crash, so it is only for a TERM that kills anyway.
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        faulthandler.register(signal.SIGTERM, descriptor, chain=True)
    os.register_at_fork(after_in_child=silence_in_child)


class _RequestStop:
    """A handler that notes the signal, and then calls the script's own handler, if it has one."""

    def __init__(self, theirs: Any) -> None:
        self.theirs = theirs

    def __call__(self, number: int, frame: FrameType | None) -> None:
        request_stop()
        if callable(self.theirs):
            self.theirs(number, frame)


def request_stop() -> None:
    global stop_requested
    stop_requested = True


def listen(number: int) -> None:
    """Take this signal for a request to stop, also if the script has set a handler since."""
    if not isinstance(theirs := signal.getsignal(number), _RequestStop):
        restore(number, _RequestStop(theirs))


def is_listening(handler: Any) -> bool:
    return isinstance(handler, _RequestStop)


def script_handles(number: int) -> bool:
    handler = signal.getsignal(number)
    return (
        callable(handler)
        and handler is not signal.default_int_handler
        and not is_listening(handler)
    )


def restore(number: int, handler: Any) -> None:
    # Only the main thread may set a handler, and one that was written in C cannot be put back.
    with ignoring(ValueError, TypeError):
        signal.signal(number, handler)


def stop_deferring_term() -> None:
    if isinstance(handler := signal.getsignal(signal.SIGTERM), _RequestStop):
        restore(signal.SIGTERM, handler.theirs)


# multiprocessing ends its workers with TERM.
os.register_at_fork(after_in_child=stop_deferring_term)
