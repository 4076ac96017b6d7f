"""The calls by which an import comes to depend on its process, or acts on the world outside it."""

import _thread
import faulthandler
import gc
import os
import random
import re
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from ddplaunch.preloading import Preload
from ddplaunch.rank import torch_private
from ddplaunch.worker.known_habits import DRAWS, READS_CLOCK, READS_PID
from ddplaunch.worker.spies import Spies

STARTS_CUDA = "starts CUDA"
STARTS_THREAD = "starts a thread"


class Habit(NamedTuple):
    what: str
    outward: bool = False  # it could outlast the process or block it, so it must not take place


def _each(what: str, events: str) -> dict[str, Habit]:
    return dict.fromkeys(events.split(), Habit(what, outward=True))


_EVENTS = {
    **_each("starts a process", "os.exec os.fork os.forkpty os.posix_spawn os.system"),
    **_each("starts a process", "subprocess.Popen"),
    **_each("uses the network", "socket.connect socket.sendto socket.sendmsg"),
    **_each("changes files", "os.chmod os.chown os.link os.remove os.rename os.rmdir os.symlink"),
    **_each("changes files", "os.truncate os.utime sqlite3.connect"),
    **_each("locks a file", "fcntl.flock fcntl.lockf"),
    **_each("sends a signal", "os.kill os.killpg signal.pthread_kill"),
    **_each("changes the working directory", "os.chdir"),
    **_each("reads standard input", "builtins.input"),
    **_each("sets a tracer", "sys.settrace sys.setprofile"),
}
_SYMBOLS = {
    **_each(STARTS_CUDA, "cuInit hipInit nvmlInit nvmlInit_v2 nvmlInitWithFlags"),
    **_each("reads variables in C", "getenv secure_getenv environ"),
    **_each(READS_PID, "getpid"),
}
# No spy can stand in for these, so a module that names their owners is profiled.
NATIVE_CALLS = {
    "datetime.now": Habit(READS_CLOCK),
    "datetime.utcnow": Habit(READS_CLOCK),
    "Generator.seed": Habit(DRAWS),
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_OWN_PROCESS = re.compile(r"/proc/(self|thread-self|\d+)/(?!mount|cgroup|exe|auxv|maps)")

AUDITED = {*_EVENTS, "open", "os.mkdir", "socket.bind", "ctypes.dlsym"}


def habit_of_event(event: str, arguments: tuple[Any, ...]) -> Habit | None:
    if event == "ctypes.dlsym":
        return _SYMBOLS.get(arguments[1])
    if event == "socket.bind":  # urllib3 binds any port, to learn whether there is IPv6
        is_probe = isinstance(arguments[1], tuple) and arguments[1][1] == 0
        return None if is_probe else Habit("uses the network", outward=True)
    if event not in ("open", "os.mkdir"):
        return _EVENTS[event]
    if isinstance(arguments[0], int) or (path := os.fsdecode(arguments[0])) == os.devnull:
        return None
    if event == "os.mkdir":
        return None if os.path.isdir(path) else Habit(f"makes {path}", outward=True)
    if arguments[2] & _WRITING:
        return Habit(f"writes {path}", outward=True)
    if path in ("/dev/random", "/dev/urandom"):
        return Habit(DRAWS)
    return Habit("reads its own process in /proc") if _OWN_PROCESS.match(path) else None


def may_call_natively(names: Collection[str]) -> bool:
    return "datetime" in names or ("Generator" in names and "seed" in names)


def post_spies(spies: Spies, order: Preload, found: Callable[[Habit], None]) -> None:
    """For the calls that Python does not audit."""
    torch = sys.modules["torch"]

    def post(owner: object, names: str, habit: Habit, when: Any = None) -> None:
        def listener(*args: Any, **kwargs: Any) -> None:
            if when is None or when(*args, **kwargs):
                found(habit)

        spies.listen(owner, names, listener)

    # A fork marks even a thread that is yet to start as ended.
    post(threading.Thread, "__init__ start", Habit(STARTS_THREAD, outward=True))
    post(_thread, "start_new_thread", Habit(STARTS_THREAD, outward=True))
    post(os, "getpid getppid getpgid getpgrp getsid", Habit(READS_PID))
    post(threading, "get_native_id", Habit(READS_PID))
    post(os, "urandom getrandom", Habit(DRAWS))
    post(uuid, "uuid1 uuid6 uuid7", Habit(DRAWS))
    post(random, "_urandom", Habit(DRAWS))
    for owner in (torch, torch.random):
        post(owner, "initial_seed get_rng_state", Habit("reads torch's seed"))
    clocks = "time time_ns monotonic monotonic_ns perf_counter perf_counter_ns"
    post(time, clocks, Habit(READS_CLOCK))
    post(time, "asctime ctime gmtime localtime", Habit(READS_CLOCK), lambda at=None: at is None)
    post(time, "strftime", Habit(READS_CLOCK), lambda form, at=None: not at and form != "%Y")
    post(time, "sleep", Habit("sleeps", outward=True))
    handling = Habit("handles signals", outward=True)
    post(signal, "signal getsignal alarm setitimer set_wakeup_fd pthread_sigmask", handling)
    post(faulthandler, "enable register dump_traceback_later", handling)
    post(gc, "disable isenabled", Habit("switches the garbage collector"))
    post(
        os, "putenv unsetenv", Habit("sets variables in C"), lambda name, *_: _is_called_directly()
    )
    post(os, "sched_setaffinity", Habit("chooses its CPUs"))
    post(torch_private.holder_of_world(), "WORLD", Habit("asks for the process group"))
    if order.binds_cpus:
        post(os, "sched_getaffinity", Habit("reads its CPUs, which --numa-binding changes"))
    if order.has_gpus:  # asking starts the driver, unless NVML answers
        post(torch.cuda, "is_available device_count", Habit("asks torch for the GPUs", True))
    terminal = Habit("asks whether it has a terminal")
    post(os, "isatty get_terminal_size", terminal, lambda stream=1: stream in order.terminals)
    for number in order.terminals:
        post((sys.stdin, sys.stdout, sys.stderr)[number], "isatty", terminal)


def _is_called_directly() -> bool:
    """And not by os.environ, where a change is seen with its name."""
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith("ddplaunch."):
        frame = frame.f_back
    return frame.f_globals is not vars(os)
