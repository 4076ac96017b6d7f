"""Present one task of a packed sweep as a job of its own, inside the real one."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ddplaunch.base import wire
from ddplaunch.schedulers.interface import Allocation, JobControl, RankPlace

TASK_VARIABLE = "DDPLAUNCH_INTERNAL_TASK"


@wire.record
class TaskIdentity(NamedTuple):
    sweep: str  # the id under which `status` shows it
    key: str  # the same in each start of the job, and for no other sweep
    number: int
    starts: int  # before this one
    job_id: str  # of the real job, if there is one
    host: str


class _TaskControl(JobControl):
    """The sweep's lead watches the time limit, and queues a task again."""

    def __init__(self, job: JobControl, starts: int) -> None:
        self._job, self._starts = job, starts

    def kill_wait_s(self) -> float | None:
        return self._job.kill_wait_s()

    def requeue(
        self, max_requeues: int, say: Callable[[str], None], leave_out: Sequence[str]
    ) -> int:
        if self._starts >= max_requeues:
            say(f"not requeued: this task has had {max_requeues} requeues. Raise --max-requeues.")
            return 1
        say("this task goes back into the sweep's queue")
        return 0


class PackedTask(Allocation):
    def __init__(self, outer: Allocation, identity: TaskIdentity) -> None:
        self._outer, self._identity = outer, identity
        self.job_id, self.requeues, self.advice = outer.job_id, identity.starts, outer.advice
        self.signals_every_process, self.grace_s = outer.signals_every_process, outer.grace_s
        self.job = _TaskControl(outer.job, identity.starts)

    def memory_bytes(self) -> int | None:
        return self._outer.memory_bytes()

    def job_words(self) -> list[str]:
        return [self.job_name(), *([f"requeue {self.requeues}"] if self.requeues else [])]

    def job_name(self) -> str:
        return f"job {self._identity.sweep}_{self._identity.number}"

    def array_id(self) -> str:
        return self._identity.key

    def array_task(self) -> str:
        return str(self._identity.number)

    def run_id(self) -> str:
        return f"{self._identity.key}_{self._identity.number}"

    def rank_variables(self, place: RankPlace, rewrite: bool) -> Mapping[str, object]:
        outer = self._outer.rank_variables(place._replace(hosts=self._identity.host), rewrite)
        return {**outer, TASK_VARIABLE: wire.encode(self._identity).decode().rstrip()}


def detect(env: Mapping[str, str], outer: Allocation) -> Allocation | None:
    identity = wire.decode(env[TASK_VARIABLE]) if TASK_VARIABLE in env else None
    # A job that a task has submitted inherits the variable.
    return PackedTask(outer, identity) if identity and identity.job_id == outer.job_id else None
