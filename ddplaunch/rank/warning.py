"""Whether this rank has been warned to stop. That may be before anything asks."""

import contextlib
import os
import signal

received = False


def note(*_: object) -> None:
    global received
    received = True


def hold_term() -> None:
    """For a script that calls should_stop(): TERM waits for the first call, and does not kill."""
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        with contextlib.suppress(ValueError):  # only the main thread may set a handler
            signal.signal(signal.SIGTERM, note)
            os.register_at_fork(after_in_child=_release_term)


def _release_term() -> None:
    """multiprocessing ends its workers with TERM."""
    if signal.getsignal(signal.SIGTERM) is note:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
