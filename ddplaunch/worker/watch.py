"""A thread in each rank. It answers the agent, and notices what would pass in silence."""

import contextlib
import os
import random
import select
import sys
import threading
import time
from typing import TYPE_CHECKING, Any

from ddplaunch import protocol, wire
from ddplaunch.detect.machine import VISIBILITY_VARIABLES
from ddplaunch.detect.torch_facts import is_set_too_late
from ddplaunch.errors import say
from ddplaunch.rank import agent_pipe, warning
from ddplaunch.stacks import main_thread_frames
from ddplaunch.worker import exit_record
from ddplaunch.worker.order import Order

if TYPE_CHECKING:
    from ddplaunch.rank.progress import Sampler
    from ddplaunch.rank.world import World

_TICK_S = 0.25
_SAMPLE_S = 0.1  # on average; at random, so as not to keep time with the steps
_GROUP_EXPECTED_S = 60


def _handled_error() -> BaseException | None:
    error: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
    return error[1] if isinstance(error, tuple) else error  # type: ignore[no-any-return]


class Watch:
    def __init__(self, order: Order) -> None:
        self.world: World | None = None
        self.sampler: Sampler | None = None
        speaks = os.environ.get("RANK") == "0"
        self._group_expected = order.script.group_expected if speaks else None
        self._world_size = int(os.environ["WORLD_SIZE"])
        self._variables = dict(os.environ) if order.forked and speaks else None
        self._judged: object = None
        self._pid, self._started_at = os.getpid(), time.time()
        self._checks = threading.Lock()  # held for good once the script has ended
        self._from_agent = order.pipes[0] if order.pipes else None
        self._wakeup, self._stopped = os.pipe(), False
        self._thread = threading.Thread(target=self._watch, name="ddplaunch-watch", daemon=True)
        self._thread.start()
        agent_pipe.tell(protocol.Watching(self._thread.native_id or 0))

    def end_checks(self, succeeded: bool) -> None:
        """The thread goes on answering, through the script's exit handlers."""
        if os.getpid() == self._pid:
            self._checks.acquire()
            self._check_variables()
            if succeeded:
                self._check_group()

    def stop(self) -> None:
        self._stopped = True
        with contextlib.suppress(OSError):
            os.write(self._wakeup[1], b".")
        self._thread.join()

    def _watch(self) -> None:
        young_until = time.monotonic() + _GROUP_EXPECTED_S
        poll, decoder = select.poll(), wire.Decoder()
        for descriptor in filter(None, (self._wakeup[0], self._from_agent)):
            poll.register(descriptor, select.POLLIN)
        dice, check_at = random.Random(), 0.0
        while not self._stopped:
            for descriptor, event in poll.poll(dice.uniform(0.5, 1.5) * _SAMPLE_S * 1000):
                if descriptor == self._from_agent and event == select.POLLIN:
                    for message in decoder.feed(os.read(descriptor, 1 << 16)):
                        self._answer(message)
                else:  # we are stopping, the agent is gone, or the script has closed our files
                    poll.unregister(descriptor)
            self._sample()
            if time.monotonic() > check_at and self._checks.acquire(blocking=False):
                check_at = time.monotonic() + _TICK_S
                try:
                    self._check_unwinding()
                    if time.monotonic() < young_until:
                        self._check_variables()
                    else:
                        self._check_group()
                finally:
                    self._checks.release()

    def _sample(self) -> None:
        if self.sampler and not self._checks.locked() and (pulse := self.sampler.sample()):
            agent_pipe.tell(pulse)

    def _answer(self, message: protocol.WantStack | protocol.Warned) -> None:
        if isinstance(message, protocol.Warned):
            warning.note()
            return
        frames, error = main_thread_frames(), _handled_error()
        handling = None if error is None else exit_record.describe_handled(error)
        waits = bool(self.sampler and self.sampler.has_unfinished_collective())
        agent_pipe.tell(protocol.RankStack(message.rank, frames, handling, waits))

    def _check_group(self) -> None:
        world = self.world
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
        holds_gpu = self.world and self.world.took_gpu_first
        with contextlib.suppress(KeyError, RuntimeError):  # the script may be changing them now
            for name, value in list(os.environ.items()):
                if value == self._variables.get(name):
                    continue
                if is_set_too_late(name) or (holds_gpu and name in VISIBILITY_VARIABLES):
                    say(
                        f"warning: the script set {name} too late: torch was loaded before this "
                        "rank was forked. Set it before importing torch, and use --start spawn."
                    )
                    self._variables = None
                    return

    def _check_unwinding(self) -> None:
        """An error whose `finally` block waits for the peers would never reach the top."""
        error, world = _handled_error(), self.world
        if error is None or not world or isinstance(error, KeyboardInterrupt):
            return
        frames = main_thread_frames()
        waits = bool(frames) and frames[-1][0].endswith("distributed_c10d.py")
        if not waits and not (world.groups_started and not world.has_group()):
            return
        if self._judged == (id(error), frames):
            return
        from ddplaunch.worker.unwinding import will_end_script

        self._judged = id(error), frames
        # The script runs on meanwhile, so the answer holds only if it is still where it was.
        doomed = will_end_script(error, self._started_at) and main_thread_frames() == frames
        if doomed and _handled_error() is error and (exit := exit_record.describe_handled(error)):
            agent_pipe.tell(exit)
