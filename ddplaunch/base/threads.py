"""Run calls that may block in threads that cannot delay our exit."""

import _thread
import gc
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from ddplaunch.base.processes import STACK_SIGNAL

T = TypeVar("T")
_OWN_OBJECTS = 400  # more than one look at a rank makes
_OWN_SIGNALS = {STACK_SIGNAL, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}


def in_background(function: Callable[[], T]) -> "Future[T]":
    """Run a call in a daemon thread, and return its future.

    Unlike in an executor, a call that hangs (on DNS or a file server) cannot delay our exit.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def in_hidden_thread(function: Callable[[], object]) -> None:
    """Start a lasting thread in a rank. The script cannot count it, join it or lose a signal to it.

    `threading` lists a thread once that logs or asks for `current_thread()`, so it must do neither.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _OWN_SIGNALS)
    try:
        _thread.start_new_thread(function, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def without_collection(work: Callable[[T], None], argument: T) -> None:
    """Call `work`, and keep its objects from starting a garbage collection that is nearly due.

    That would run the script's finalisers in our thread. Before Python 3.11.9, one that starts
    inside `sys._current_frames` can also deadlock. A context manager would be such an object.
    """
    usual, needed = gc.get_threshold()[0], gc.get_count()[0] + _OWN_OBJECTS
    raised = needed + _OWN_OBJECTS if 0 < usual < needed else None
    if raised:
        gc.set_threshold(raised)
    try:
        work(argument)
    finally:
        if gc.get_threshold()[0] == raised:  # Otherwise the script has set its own meanwhile.
            gc.set_threshold(usual)


async def in_thread(function: Callable[[], T]) -> T:
    """Await a blocking call, which runs in a daemon thread."""
    import asyncio  # A rank loads this module before the script, and has no use for asyncio.

    return await asyncio.wrap_future(in_background(function))
