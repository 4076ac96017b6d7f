"""A thread in each rank that notices what would otherwise pass in silence."""

import contextlib
import os
import sys
import threading
import time
from typing import Any

from ddplaunch.detect.machine import VISIBILITY_VARIABLES
from ddplaunch.detect.torch_facts import read_at_import
from ddplaunch.errors import say
from ddplaunch.rank import agent_pipe
from ddplaunch.worker import exit_record

_TICK_S = 0.25
_GROUP_EXPECTED_S = 60
# Libraries set these for themselves, and read them late.
_HARMLESS = ("_CACHE_DIR", "KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK", "NVML_BASED_CUDA_CHECK")


def _world() -> Any:
    return getattr(sys.modules.get("ddplaunch.rank.world"), "entered", None)


class Watch:
    def __init__(self, forked: bool, group_expected: str | None) -> None:
        speaks = os.environ.get("RANK") == "0"
        self._group_expected = group_expected if speaks else None
        self._world_size = int(os.environ["WORLD_SIZE"])
        self._variables = dict(os.environ) if forked and speaks else None
        self._judged: int | None = None
        self._pid = os.getpid()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="ddplaunch-watch", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def finish(self, succeeded: bool) -> None:
        if os.getpid() != self._pid:
            return
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()
        self._check_variables()
        if succeeded:
            self._check_group()

    def _watch(self) -> None:
        young_until = time.monotonic() + _GROUP_EXPECTED_S
        while not self._done.wait(_TICK_S):
            self._check_unwinding()
            if time.monotonic() < young_until:
                self._check_variables()
            else:
                self._check_group()

    def _check_group(self) -> None:
        world = _world()
        if self._group_expected and self._world_size > 1 and not (world and world.groups_started):
            say(
                f"warning: the group was left to the script ({self._group_expected}), but none has "
                f"started, so {self._world_size} copies run alone. To have it started for them, "
                "use --init always."
            )
        self._group_expected = None

    def _check_variables(self) -> None:
        if self._variables is None:
            return
        holds_gpu = getattr(_world(), "took_gpu_first", False)
        with contextlib.suppress(KeyError, RuntimeError):  # the script may be changing them now
            for name, value in list(os.environ.items()):
                if value == self._variables.get(name) or name.endswith(_HARMLESS):
                    continue
                if read_at_import(name) or (holds_gpu and name in VISIBILITY_VARIABLES):
                    say(
                        f"warning: the script set {name} too late: torch was loaded before this "
                        "rank was forked. Set it before importing torch, and use --start spawn."
                    )
                    self._variables = None
                    return

    def _check_unwinding(self) -> None:
        """An error whose `finally` block waits for the peers would never reach the top."""
        main = threading.main_thread().ident or 0
        error: Any = sys._current_exceptions().get(main)
        error = error[1] if isinstance(error, tuple) else error  # a tuple before Python 3.12
        if error is None or id(error) == self._judged or not (world := _world()):
            return
        frame = sys._current_frames()[main]
        waits = frame.f_code.co_filename.endswith("distributed_c10d.py")
        if not waits and not (world.groups_started and not world.has_group()):
            return
        from ddplaunch.worker.unwinding import will_end_script

        self._judged = id(error)
        if not isinstance(error, KeyboardInterrupt | GeneratorExit) and will_end_script(error):
            record = exit_record.describe(error)
            if record["status"]:
                agent_pipe.tell(**record)
