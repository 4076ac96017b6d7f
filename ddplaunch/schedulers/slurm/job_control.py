"""Ask Slurm's controller about the job that we run in, and give it orders."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from shutil import which

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError
from ddplaunch.schedulers.interface import Ending, JobControl
from ddplaunch.schedulers.slurm import commands, lost_nodes
from ddplaunch.schedulers.slurm.file_names import fill_in
from ddplaunch.schedulers.slurm.lost_nodes import hosts_in
from ddplaunch.schedulers.slurm.requeue import preemption, requeue


class SlurmJob(JobControl):
    """The calls to Slurm's controller about one job."""

    def __init__(
        self, job_id: str, requeues: int, env: Mapping[str, str], fill_path: Callable[[str], str]
    ) -> None:
        self._job_id, self._requeues, self._env, self._fill_path = job_id, requeues, env, fill_path

    def node_address(self, host: str) -> str:
        return commands.node_address(host, self._env)

    def kill_wait_s(self) -> float | None:
        return commands.kill_wait_s(self._job_id, self._env)

    def seconds_left(self) -> float | None:
        ends = self._record().get("EndTime", "")
        return int(ends) - time.time() if ends.isdecimal() else None

    def is_preempted(self) -> bool:
        return preemption(self._record(), self._env) is not None

    def why_ending(self) -> Ending | None:
        job = self._record()
        # Before 24.05, Slurm forgets to requeue a job that ends within its grace time.
        if preemption(job, self._env) == "requeue":
            return "owed"
        out_of_time = job.get("Reason") == "TimeLimit" or job.get("PreemptTime", "").isdecimal()
        return "out of time" if out_of_time else None

    def requeue(
        self, max_requeues: int, say: Callable[[str], None], leave_out: Sequence[str]
    ) -> int:
        return requeue(self._job_id, self._requeues, max_requeues, self._env, say, leave_out)

    def cancel(self) -> None:
        with ignoring(LaunchError):
            commands.call(["scancel", self._job_id], self._env)

    def job_has_node(self, host: str, without: str = "") -> bool | None:
        if not which("scontrol", path=self._env.get("PATH")):  # This may be a container.
            return None
        held = {
            name
            for part in commands.show_job_if_possible(self._job_id, self._env)
            if part["JobState"] in commands.RUNNING and int(part["Restarts"]) <= self._requeues
            for name in hosts_in(part)
        }
        return host in held and without not in held

    def has_lost(self, host: str) -> bool:
        with ignoring(LaunchError):
            shown = commands.show("node", host, self._env)
            return bool(re.search(r"\bState=\S*(DOWN|NOT_RESP|\*)", shown))
        return False

    def log_of_lost_script(self, host: str) -> str | None:
        with ignoring(LaunchError):
            shown = commands.show("job", self._job_id, self._env)
            jobs = commands.parse_jobs(shown, self._job_id)
            found = re.search(r"(?m)^   StdErr=(/.*)$", shown)
            if found and jobs and jobs[0].get("BatchHost") == host:
                return fill_in(self._fill_path(found[1]), {"N": host})
        return None

    def drop_nodes(self, hosts: Sequence[str], say: Callable[[str], None]) -> None:
        lost_nodes.drop(self._job_id, hosts, self._env, say)

    def _record(self) -> Mapping[str, str]:
        return next(iter(commands.show_job_if_possible(self._job_id, self._env)), {})
