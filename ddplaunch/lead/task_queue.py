"""This module hands a packed sweep's tasks to free slots. It has no I/O and no clock."""

import signal
from collections import Counter, deque
from collections.abc import Iterator, Mapping

from ddplaunch.base.options import Recovery
from ddplaunch.base.processes import WARNING_SIGNALS, signal_name
from ddplaunch.base.ranges import compress_numbers, counted
from ddplaunch.comms.protocol import TaskEnded
from ddplaunch.plan.requeue import RequeueFacts, decide
from ddplaunch.report.result import Failure, RunResult

Slot = tuple[str, int]  # a member's token, and a number on its node
_LONGEST_LIST = 60


class TaskQueue:
    def __init__(
        self,
        slots: Mapping[str, int],
        ends: Mapping[int, TaskEnded | None],
        starts: Mapping[int, int],
        recovery: Recovery,
    ) -> None:
        """`ends` has every task, and how it ended if an earlier start of the job saw that."""
        self.running: dict[Slot, int] = {}
        self.starts = Counter(starts)
        self.ended = {task: end for task, end in ends.items() if end}
        self.failed = {task for task, end in self.ended.items() if end.status}
        self.gone: set[str] = set()
        self._waiting = deque(task for task, end in ends.items() if not end)
        # Few tasks are spread over all nodes.
        every = [(token, number) for token, count in slots.items() for number in range(count)]
        self._free = deque(sorted(every, key=lambda slot: slot[1]))
        self._recovery, self._stops = recovery, list[int]()
        self._was_warned = self._wants_requeue = self._progressed = False
        self._last_fault = ""

    def hand_out(self) -> Iterator[tuple[Slot, int, int]]:
        """Yield each slot that is to start a task, the task, and its starts so far."""
        while self._waiting and self._free and not (self._stops or self._wants_requeue):
            slot, task = self._free.popleft(), self._waiting.popleft()
            self.running[slot] = task
            self.starts[task] += 1
            yield slot, task, self.starts[task] - 1

    def note_signal(self, number: int, is_out_of_time: bool = False) -> None:
        self._was_warned, self._wants_requeue = True, self._wants_requeue or is_out_of_time
        self._stops += [] if number in WARNING_SIGNALS else [number]

    def lose(self, token: str) -> list[Slot]:
        """Give up a node, and return the slots in which it ran tasks."""
        self.gone.add(token)
        self._free = deque(slot for slot in self._free if slot[0] != token)
        return [slot for slot in self.running if slot[0] == token]

    def take(self, slot: Slot, end: TaskEnded) -> None:
        task = self.running.pop(slot)
        if end.how == "stopped" and not self._was_warned:  # The signal came to that task alone.
            end = end._replace(how="ended", status=end.status or 1)
        if end.how == "bad slot":
            self._last_fault = f"; {end.summary}"
        elif slot[0] not in self.gone:
            self._free.append(slot)
        if end.how == "ended":
            self.ended[task] = end
            self.failed |= {task} if end.status else set()
        else:
            (self._waiting.append if end.how == "requeued" else self._waiting.appendleft)(task)
        self._wants_requeue |= end.how == "requeued" and self._was_warned
        # Training that was not saved for us counts only if the user says that it resumes.
        resumes = end.how == "requeued" or "requeue_on" in self._recovery.sources
        self._progressed |= end.how == "ended" or (resumes and end.progressed)

    def result(self, name: str) -> RunResult:
        if self._waiting:
            return self._unfinished()
        if not self.failed:
            return RunResult()
        first, numbers = min(self.failed), compress_numbers(self.failed)
        which = f" ({numbers})" if len(numbers) <= _LONGEST_LIST else ""
        summary = (
            f"{len(self.failed)} of {counted(len(self.ended), 'task')}{which}; "
            f"in {name}_{first}, {self.ended[first].summary}"
        )
        return RunResult.of_failure(Failure("exit", self.ended[first].status, [], [], summary))

    def _unfinished(self) -> RunResult:
        left = f"{counted(len(self._waiting), 'task')} unfinished"
        if self._stops or self._wants_requeue:
            cause = signal_name(self._stops[0]) if self._stops else "a warning"
            status = 128 + self._stops[0] if self._stops else 1
            failure = Failure("stopped", status, [], [], f"{cause} stopped the sweep, with {left}")
        else:
            summary = f"no slot is left, with {left}{self._last_fault}"
            failure = Failure("lost node", 1, [], [], summary)
        asked, requeue_on = self._wants_requeue, self._recovery.requeue_on
        return RunResult.of_failure(failure)._replace(
            requeue=bool(decide(RequeueFacts(requeue_on, failure.kind, asked, self._stops))),
            terminated=signal.SIGTERM in self._stops,
            progressed=self._progressed,
        )
