"""Ask Slurm's controller about the job that we run in, and give it orders."""

import re
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from shutil import which

from ddplaunch.base.debug import debug, ignoring
from ddplaunch.base.errors import LaunchError
from ddplaunch.base.processes import WARNING_SIGNALS, signal_name
from ddplaunch.base.ranges import compress_hosts
from ddplaunch.schedulers.interface import Ending, JobControl, WarningPlan
from ddplaunch.schedulers.slurm import commands
from ddplaunch.schedulers.slurm.commands import ControllerAway, Record
from ddplaunch.schedulers.slurm.file_names import fill_in
from ddplaunch.schedulers.slurm.lost_nodes import Exclusion, hosts_in, shrink
from ddplaunch.schedulers.slurm.preemption import rules_for

_AWAY_S, _RETRY_S = 600, 2
_DEFAULT_KILL_WAIT_S = 30


class SlurmJob(JobControl):
    def __init__(
        self, job_id: str, requeues: int, env: Mapping[str, str], fill_path: Callable[[str], str]
    ) -> None:
        self._job_id, self._requeues, self._env, self._fill_path = job_id, requeues, env, fill_path

    def node_address(self, host: str) -> str:
        with ignoring(LaunchError):
            if found := re.search(r"\bNodeAddr=(\S+)", commands.show("node", host, self._env)):
                return found[1]
        return ""

    def kill_wait_s(self) -> float | None:
        """Return the seconds from Slurm's TERM to its KILL, or None if the job runs on.

        A job runs on after `scancel --signal`, and in pre-emption's grace time.
        """
        with ignoring(LaunchError):
            records = commands.show_job(self._job_id, self._env)
            if records and records[0]["JobState"] in commands.RUNNING:
                return None
            config = commands.show("config", "", self._env)
            if found := re.search(r"(?m)^KillWait\s*= (\d+)", config):
                return int(found[1])
        return _DEFAULT_KILL_WAIT_S

    def seconds_left(self) -> float | None:
        ends = self._record().get("EndTime", "")
        return int(ends) - time.time() if ends.isdecimal() else None

    def plan_warning(self) -> WarningPlan:
        from ddplaunch.schedulers.slurm import batch_shell  # A rank must not get psutil unasked.

        job = self._record()
        times = [job.get(name, "") for name in ("EndTime", "StartTime")]
        if job.get("BatchFlag", "0") == "0" or not all(map(str.isdecimal, times)):
            return WarningPlan()
        plan = batch_shell.plan_warning(self._job_id, int(times[0]) - int(times[1]), self._env)
        return plan if plan.number or job.get("Requeue") != "0" else WarningPlan()

    def end_script(self) -> None:
        from ddplaunch.schedulers.slurm import batch_shell

        batch_shell.end(self._env, max((self.kill_wait_s() or _DEFAULT_KILL_WAIT_S) - 4, 1))

    def may_be_requeued(self) -> bool:
        """Tell whether this is a batch job that allows it. With no answer, we assume so."""
        job = self._record()
        return job.get("BatchFlag") != "0" and job.get("Requeue") != "0"

    def is_preempted(self) -> bool:
        return _is_in_grace_time(self._record())

    def why_ending(self) -> Ending | None:
        job = self._record()
        # Before 24.05, Slurm forgets to requeue a job that ends within its grace time.
        if _is_in_grace_time(job) and rules_for(job, self._env).requeues:
            return "owed"
        out_of_time = job.get("Reason") == "TimeLimit" or job.get("PreemptTime", "").isdecimal()
        return "out of time" if out_of_time else None

    def requeue(
        self, max_requeues: int, say: Callable[[str], None], leave_out: Sequence[str]
    ) -> int:
        job_id, give_up_at = self._job_id, None
        exclusion = Exclusion(job_id, leave_out, self._env, say)
        while True:
            try:
                # Check again each time, since the job may have been cancelled or requeued.
                return self._try_requeue(max_requeues, say, exclusion)
            except ControllerAway as error:
                debug(f"cannot requeue the job yet: {error}")
                if give_up_at is None:
                    give_up_at = time.monotonic() + _AWAY_S
                    say(f"Slurm's controller is away; trying to requeue for up to {_AWAY_S} s")
                if time.monotonic() > give_up_at:
                    say(
                        f"not requeued: Slurm's controller was away for {_AWAY_S} s. When it is "
                        f"back, run `scontrol requeue {job_id}`, or submit the job again."
                    )
                    return 1
                time.sleep(_RETRY_S)
            except LaunchError as error:
                say(f"not requeued: job {job_id}: {str(error).rstrip('.')}.")
                return 1

    def _try_requeue(
        self, max_requeues: int, say: Callable[[str], None], exclusion: Exclusion
    ) -> int:
        job_id, requeues, env = self._job_id, self._requeues, self._env
        # Without an answer, a cancelled job could be brought back.
        if not (records := commands.show_job(job_id, env)):
            raise LaunchError("scontrol does not show it. Submit it again.")
        job = records[0]
        if int(job["Restarts"]) > requeues:
            say(f"Slurm has requeued job {job_id} already")
            # The requeue may have been our own call, which its TERM then killed.
            exclusion.after_requeue()
            return 0
        if _was_cancelled(job, env):
            say(f"not requeued: job {job_id} was cancelled")
            return 128 + signal.SIGTERM
        if requeues >= max_requeues:
            say(
                f"not requeued: job {job_id} has had {max_requeues} requeues. Raise --max-requeues."
            )
            return 1
        if job.get("BatchFlag") == "0":
            raise LaunchError("only batch jobs can be. Run the same command again to resume.")
        if job.get("Requeue") == "0":
            raise LaunchError("it may not be. Submit it again, with sbatch --requeue.")
        if number := _killer_of_shell(job):
            say(
                f"warning: {signal_name(number)} has killed the batch shell. Drop B: from --signal."
            )
        exclusion.before_requeue(job)
        say(f"requeueing job {job_id} ({requeues + 1} of at most {max_requeues}){exclusion.words}")
        if exclusion.words or not (_is_in_grace_time(job) and rules_for(job, env).requeues_on_exit):
            commands.call(["scontrol", "requeue", job_id], env)
        exclusion.after_requeue()
        return 0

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
        """Shrink the job, retrying while the controller is away, and warn if Slurm refuses."""
        while True:
            try:
                return shrink(self._job_id, hosts, self._env)
            except ControllerAway as error:  # While it is away, it marks no node DOWN either.
                debug(f"cannot shrink the job yet: {error}")
                time.sleep(_RETRY_S)
            except LaunchError as error:
                return say(
                    f"warning: Slurm does not let job {self._job_id} give up "
                    f"{compress_hosts(hosts)} ({str(error).splitlines()[-1].rstrip('.')}). "
                    "The run goes on, but once that node is DOWN, Slurm requeues or ends the job. "
                    "Submit with --no-kill to keep it."
                )

    def _record(self) -> Mapping[str, str]:
        return next(iter(commands.show_job_if_possible(self._job_id, self._env)), {})


def _is_in_grace_time(job: Mapping[str, str]) -> bool:
    return job.get("JobState") in commands.RUNNING and job.get("PreemptTime", "").isdecimal()


def _killer_of_shell(job: Record) -> int | None:
    """Return the warning signal of which the batch shell has died, if it has."""
    number = job.get("ExitCode", "").partition(":")[2]
    return next((each for each in WARNING_SIGNALS if str(each.value) == number), None)


def _was_cancelled(job: Record, env: Mapping[str, str]) -> bool:
    """Tell whether the job was cancelled. Slurm shows COMPLETING, whatever ends a job."""
    if job["JobState"] != "COMPLETING" or job["Reason"] == "TimeLimit":
        return job["JobState"] == "CANCELLED"
    if _killer_of_shell(job):
        return False
    if not (job.get("PreemptTime", "").isdecimal() and job["EndTime"].isdecimal()):
        return True
    # Pre-emption ends a job when its grace time is over. Whoever ended it sooner cancelled it.
    lasted_s = int(job["EndTime"]) - int(job["PreemptTime"])
    grace_s = rules_for(job, env).grace_s
    return lasted_s < grace_s if grace_s else lasted_s > 1
