"""Find the user's jobs in the records and in Slurm.

The number of calls to Slurm is fixed, however many jobs there are.
"""

import functools
import os
import re
from collections.abc import Iterable, Mapping, Sequence

from ddplaunch.base.debug import debug, ignoring
from ddplaunch.base.errors import LaunchError, UsageError
from ddplaunch.base.ranges import compress_numbers
from ddplaunch.jobs.history import by_hand, records
from ddplaunch.jobs.history.records import JobFolder, JobRecord
from ddplaunch.jobs.history.tasks import Known, Task
from ddplaunch.jobs.jobfile.log_paths import file_stem
from ddplaunch.jobs.jobfile.units import array_tasks
from ddplaunch.schedulers.slurm import queue
from ddplaunch.schedulers.slurm.env import env_for_cluster, is_federated
from ddplaunch.schedulers.slurm.queue import ENDED, Row, TaskState

RECENT_JOBS, RECENT_OTHER_RUNS = 20, 5
Key = tuple[str, str]  # a cluster and a job's id


def _key(cluster: str, job_id: str) -> Key:
    return "*" if is_federated(job_id) else cluster, job_id


class JobIndex:
    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self.cluster = ""  # the one that this host's commands reach
        self._ends: dict[Key, dict[str, TaskState]] = {}
        self.refresh()

    def refresh(self) -> None:
        """Ask Slurm afresh."""
        self.silent: dict[str, LaunchError] = {}  # the clusters that could not be asked
        self.accounting_error: LaunchError | None = None
        self._queue: dict[Key, dict[str, Row]] = {}
        self._asked: set[str] = set()
        try:
            self.cluster = self.cluster or queue.cluster_name(self._env)
            self._ask_queue(self.cluster)
        except LaunchError as error:
            debug(f"cannot ask Slurm: {error}")
            self.silent[""] = error

    def env_for(self, cluster: str) -> Mapping[str, str]:
        return self._env if cluster == self.cluster else env_for_cluster(cluster, self._env)

    def _ask_queue(self, cluster: str) -> None:
        if not cluster or cluster in self._asked:
            return
        self._asked.add(cluster)
        try:
            if "" in self.silent:
                raise self.silent[""]
            for row in queue.my_tasks(self.env_for(cluster)):
                self._queue.setdefault(_key(cluster, row["ArrayJobID"]), {})[row["ArrayTaskID"]] = (
                    row
                )
        except LaunchError as error:
            self.silent[cluster] = error

    def rows_on(self, cluster: str) -> list[Row]:
        self._ask_queue(cluster)
        on_it = (rows for key, rows in self._queue.items() if key[0] in (cluster, "*"))
        return [row for rows in on_it for row in rows.values()]

    def may_yet_run(self, job_id: str, cluster: str) -> bool:
        self._ask_queue(cluster)
        return cluster in self.silent or self._is_active(job_id, cluster)

    def _jobs(self, folders: Iterable[JobFolder]) -> tuple[list[JobRecord], list[JobRecord]]:
        """Return the jobs that are recorded, and those that only the queue knows."""
        found = [job for folder in folders if (job := folder.job())]
        # In a federation, the cluster that runs a job describes it too, but knows less of it.
        found.sort(key=lambda job: not job.by_hand)
        jobs = {_key(job.cluster, job.job_id): job for job in found}
        others = [
            by_hand.from_queue(next(iter(rows.values())), key[0].strip("*") or self.cluster)
            for key, rows in self._queue.items()
            if key not in jobs
        ]
        return list(jobs.values()), others

    def recent(self, everything: bool) -> list[JobRecord]:
        """Return the recent jobs and all that have yet to end, with the newest last."""
        recorded, others = self._jobs(records.job_folders())
        jobs = sorted(recorded + list(filter(_launches_us, others)), key=_age)
        newest = [job for job in jobs if job.cluster][-RECENT_JOBS:]
        newest += [job for job in jobs if not job.cluster][-RECENT_OTHER_RUNS:]
        return [
            job
            for job in jobs
            if everything or job in newest or self._is_active(job.job_id, job.cluster)
        ]

    def _is_active(self, job_id: str, cluster: str) -> bool:
        rows = self._queue.get(_key(cluster, job_id), {})
        return any(row["State"] not in ENDED for row in rows.values())

    def find(self, word: str) -> tuple[JobRecord, list[Task]]:
        """Find a job and its tasks by a job's id, a task's id, or the newest job's name."""
        job, wanted = self.locate(word)
        return job, chosen(self.tasks([job]), wanted)

    def locate(self, word: str) -> tuple[JobRecord, set[str]]:
        """Return the job, and the tasks that `word` names, with no further call to Slurm."""
        match = re.fullmatch(r"([0-9]+|\d{6}-\d{6}-\w{4})(?:_([0-9]+|\[[0-9,:-]+\]))?", word)
        job_id, wanted = (match[1], set(array_tasks(match[2] or ""))) if match else (word, set())
        folders = list(records.job_folders())
        named = [each for each in folders if os.path.basename(each.path).startswith(f"{job_id}@")]
        fitting = [job for jobs in self._jobs(named) for job in jobs if job.job_id == job_id]
        if not fitting:
            every = [job for jobs in self._jobs(folders) for job in jobs]
            fitting = [job for job in every if job.name == word]
        if not fitting:
            raise self._unknown(word)
        job = max(fitting, key=lambda job: (bool(match) and job.cluster == self.cluster, _age(job)))
        return job, wanted

    def _unknown(self, word: str) -> UsageError:
        for (_, job_id), rows in self._queue.items():
            for task in (task for task, row in rows.items() if row["JobID"] == word):
                return UsageError(f"{word} is an array's task. Name it as {job_id}_{task}.")
        unasked = " (Slurm could not be asked)" if "" in self.silent else ""
        return UsageError(
            f"no job {word!r} of yours is recorded or queued{unasked}. "
            "Give an id or a name from `ddplaunch status --all`."
        )

    def tasks(self, jobs: Sequence[JobRecord]) -> list[Task]:
        """Return every task of these jobs, and ask sacct about those whose state is unknown."""
        known = []
        for job in jobs:
            self._ask_queue(job.cluster)
            key = _key(job.cluster, job.job_id)
            known.append(Known(job, self._queue.get(key, {}), self._ends.setdefault(key, {})))
        for cluster in {job.cluster for job in jobs} - {"", *self.silent}:
            if gaps := {k.job.job_id: k for k in known if k.job.cluster == cluster and k.has_gap}:
                self._ask_accounting(gaps, cluster)
        return [task for each in known for task in each.conclude()]

    def _ask_accounting(self, gaps: Mapping[str, Known], cluster: str) -> None:
        rows: dict[str, list[queue.Accounted]] = {}
        try:
            for row in queue.accounted(gaps, self.env_for(cluster)):
                rows.setdefault(row.job_id, []).append(row)
        except LaunchError as error:
            self.accounting_error = error
        for job_id, each in gaps.items():
            each.add_accounted(rows.get(job_id, ()))

    def latest_tries(self, tasks: Sequence[Task]) -> list[Task]:
        """Replace each task that has been resubmitted with its latest resubmission."""
        later: dict[tuple[str, str], Task] = {(t.job.cluster, t.name): t for t in tasks}
        found, seen = tasks, set[tuple[str, str]]()
        while (
            ids := {
                (task.resubmitted_as.partition("_")[0], task.job.cluster)
                for task in found
                if task.resubmitted_as and (task.job.cluster, task.resubmitted_as) not in later
            }
            - seen
        ):
            seen |= ids
            found = self.tasks([job for each in ids if (job := JobFolder.of(*each).job())])
            later |= {(task.job.cluster, task.name): task for task in found}
        latest = []
        for task in tasks:
            while (again := later.get((task.job.cluster, task.resubmitted_as))) and (
                _age(again.job) > _age(task.job)
            ):
                task = again
            latest.append(task)
        return latest


def chosen(tasks: list[Task], wanted: set[str]) -> list[Task]:
    if missing := wanted - {each.task for each in tasks}:
        task, job_id = min(missing, key=int), tasks[0].job.job_id
        if not tasks[0].task:
            raise UsageError(f"job {job_id} is no array. Name it without `_{task}`.")
        known = compress_numbers(int(each.task) for each in tasks if each.task)
        raise UsageError(f"job {job_id} has no task {task}. Choose from {known}.")
    return [each for each in tasks if not wanted or each.task in wanted]


def first_submission(job: JobRecord) -> JobRecord:
    while (before := job.resubmits and JobFolder.of(job.resubmits, job.cluster).job()) and (
        _age(before) < _age(job)
    ):
        job = before
    return job


def _age(job: JobRecord) -> tuple[int, int, str]:
    return int(job.submitted_at), len(job.job_id) if job.cluster else 0, job.job_id


def _launches_us(job: JobRecord) -> bool:
    """Tell whether a queued job that has no record is one of ours."""
    kept = os.path.join(job.folder, f"{file_stem(job.name)}-{job.job_id}.sbatch")
    return _mentions_us(job.job_file) or _mentions_us(kept)


@functools.cache
def _mentions_us(job_file: str) -> bool:
    if os.path.isfile(job_file):
        with ignoring(OSError), open(job_file, "rb") as file:
            return b"ddplaunch" in file.read(1 << 20)
    return False
