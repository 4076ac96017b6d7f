"""Slurm, behind the interface of schedulers/base.py.

Its commands are imported late: an agent needs none of them to start.
"""

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from ddplaunch import parsing
from ddplaunch.detect.machine import Grant
from ddplaunch.errors import LaunchError, UsageError
from ddplaunch.options import Options
from ddplaunch.schedulers.base import Advice, Delivery, RankPlace, Scheduler, Shell, Starter, Task
from ddplaunch.schedulers.slurm import inherited
from ddplaunch.schedulers.slurm.env import read_components, read_job_id, read_step
from ddplaunch.schedulers.slurm.file_names import fill_in

_GRACE_S = 600  # above sites' KillWait; Slurm's own KILL comes first
# Every agent exits with the job's status, so these lines would blame each node in turn.
_SRUN_BLAME = rb"(?m)^srun: error: \S+: tasks? [\d,-]+: Exited with exit code \d+\n"
_NO_BINDING = b"srun: cluster configuration lacks support for cpu binding\n"  # we asked for none


class Slurm(Scheduler):
    signals_every_process = True
    advice = Advice(
        leave_out="leave it out with --exclude",
        more_memory="Ask for more with --mem, or load less",
        more_cpus="Ask Slurm for more, as with --cpus-per-gpu=4",
        who_kills="Slurm does so when a job exceeds --mem",
        who_terminates="a cancel, the time limit or pre-emption",
        without_shell=(
            "a lost node stays in this job, which Slurm requeues or ends once that node is DOWN. "
            "To keep it, write `exec ddplaunch`, with no srun and no --output in --srun-args."
        ),
    )

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self.job_id = read_job_id(env)
        self.requeues = parsing.variable(env, "SLURM_RESTART_COUNT", parsing.index) or 0
        self._has_terminal = "SLURM_PTY_PORT" in env  # its peers will not run what is typed here
        self._in_step = "SLURM_STEP_ID" in env
        self.stands_by = (
            self._has_terminal and self._in_step and env.get("SLURM_PROCID", "0") != "0"
        )

    @functools.cached_property
    def _step(self) -> Task | None:
        return read_step(self._env, self.job_id, self.requeues)

    @property
    def task(self) -> Task | None:
        return None if self._has_terminal else self._step

    def grant(self) -> Grant:
        env = self._env
        asked = f"gpu:{env.get('SLURM_GPUS_PER_TASK', '')},{env.get('SLURM_TRES_PER_TASK', '')}"
        per_task = re.search(r"gpu(?::[^,=]*)?[:=](\d+)(?:,|$)", asked)
        # Under --gpu-bind=none, Slurm 22.05 sets no CUDA_VISIBLE_DEVICES.
        unbound = env.get("SLURMD_TRES_BIND", "").endswith("gpu:none")
        numbers = env.get("SLURM_STEP_GPUS") or env.get("SLURM_JOB_GPUS", "")
        return Grant(
            env.get("SLURMD_NODENAME"),
            parsing.variable(env, "SLURM_CPUS_ON_NODE", parsing.count),
            parsing.variable(env, "SLURM_GPUS_ON_NODE", parsing.index),
            int(per_task[1]) if per_task else 0,
            tuple(re.findall(r"\d+", numbers)) if unbound else (),
        )

    def job_words(self) -> list[str]:
        task = self.log_folder("%A_%a") if "SLURM_ARRAY_TASK_ID" in self._env else self.job_id
        own = f"job {self.job_id}" if task == self.job_id else f"job {self.job_id} ({task})"
        return [own, f"requeue {self.requeues}"] if self.requeues else [own]

    def run_id(self) -> str:
        cluster = re.sub(r"[^\w.-]", "_", self._env.get("SLURM_CLUSTER_NAME") or "slurm")
        return f"{cluster}-{self._env['SLURM_JOB_ID']}"

    def log_folder(self, pattern: str) -> str:
        env = self._env
        known = {
            "j": env["SLURM_JOB_ID"],
            "J": env["SLURM_JOB_ID"],
            "A": env.get("SLURM_ARRAY_JOB_ID", env["SLURM_JOB_ID"]),
            "a": env.get("SLURM_ARRAY_TASK_ID", "4294967294"),
            "x": env.get("SLURM_JOB_NAME", "%x").replace("/", "_"),
            "u": env.get("SLURM_JOB_USER") or env.get("USER", "%u"),
        }
        return fill_in(pattern, known)

    def shares_folder(self, pattern: str) -> bool:
        return "SLURM_ARRAY_TASK_ID" in self._env and not re.search("%[0-9]*[ajJ]", pattern)

    def rank_variables(self, place: RankPlace, rewrite: bool) -> Mapping[str, object]:
        origin = {inherited.ORIGIN_VARIABLE: inherited.origin(self._env)}
        if not rewrite:
            return origin
        nodes = {
            "SLURM_NODEID": place.node_rank,
            "SLURM_TASKS_PER_NODE": place.ranks_per_node,
            **{f"SLURM_{n}": place.nodes for n in ("NNODES", "JOB_NUM_NODES", "STEP_NUM_NODES")},
            **{f"SLURM_{n}NODELIST": place.hosts for n in ("", "JOB_", "STEP_")},
        }
        return {
            **(nodes if place.hosts else {}),
            **origin,
            "SLURM_PROCID": place.rank,
            "SLURM_LOCALID": place.local_rank,
            "SLURM_GTIDS": ",".join(map(str, place.node_ranks)),
            "SLURM_NTASKS": place.world_size,
            "SLURM_NPROCS": place.world_size,
            "SLURM_NTASKS_PER_NODE": len(place.node_ranks),
            "SLURM_STEP_NUM_TASKS": place.world_size,
            "SLURM_STEP_TASKS_PER_NODE": place.ranks_per_node,
        }

    def has_set(self, variable: str) -> bool:
        # srun sets these for its own tasks, and in a container we cannot see the task's process.
        if variable.startswith("PMI") and "MPI_LOCALNRANKS" not in self._env and self._in_step:
            return True
        return inherited.came_with_task(variable, self._env)

    def lead_names(self) -> Iterable[str]:
        return self._lead_names(next(iter(self.task.hosts))) if self.task else ()

    def _lead_names(self, lead: str) -> Iterator[str]:
        # A batch script's srun runs on the job's first node, which is often the lead.
        yield self._env.get("SLURM_LAUNCH_NODE_IPADDR", "")
        from ddplaunch.schedulers.slurm.commands import node_address

        yield node_address(lead, self._env)

    def idle_tasks_warning(self) -> str | None:
        with contextlib.suppress(LaunchError):
            parts = read_components(self.job_id, self._env)
            tasks = sum(sum(part.tasks_per_node) or part.nodes for part in parts)
            if tasks > 1 and not self._has_terminal:
                return (
                    f"job {self.job_id} has room for {tasks} tasks, but this process runs alone. "
                    "Start it with `ddplaunch train.py` or `srun python train.py`."
                )
        return None

    def grace_s(self, options: Options) -> float:
        return _GRACE_S

    def kill_wait_s(self) -> float | None:
        from ddplaunch.schedulers.slurm.commands import kill_wait_s

        return kill_wait_s(self.job_id, self._env)

    def requeue(
        self, max_requeues: int, say: Callable[[str], None], leave_out: Sequence[str] = ()
    ) -> int:
        from ddplaunch.schedulers.slurm.requeue import requeue

        return requeue(self.job_id, self.requeues, max_requeues, self._env, say, leave_out)

    def is_preempted(self) -> bool:
        from ddplaunch.schedulers.slurm.requeue import preemption

        return preemption(self._record(), self._env) is not None

    def seconds_left(self) -> float | None:
        ends = self._record().get("EndTime", "")
        return int(ends) - time.time() if ends.isdecimal() else None

    def _record(self) -> Mapping[str, str]:
        from ddplaunch.schedulers.slurm.commands import show_job_if_possible

        return next(iter(show_job_if_possible(self.job_id, self._env)), {})

    def is_requeue_due(self, at_time_limit: bool) -> bool:
        from ddplaunch.schedulers.slurm.requeue import preemption

        job = self._record()
        out_of_time = job.get("Reason") == "TimeLimit" or job.get("PreemptTime", "").isdecimal()
        # Before 24.05, Slurm forgets to requeue a job that ends within its grace time.
        return (at_time_limit and out_of_time) or preemption(job, self._env) == "requeue"

    def holds(self, host: str, without: str = "") -> bool | None:
        from shutil import which

        from ddplaunch.schedulers.slurm import commands, lost_nodes

        if not which("scontrol", path=self._env.get("PATH")):  # as in a container
            return None
        parts = commands.show_job_if_possible(self.job_id, self._env)
        held = lost_nodes.held_hosts(parts, self.requeues)
        return host in held and without not in held

    def has_lost(self, host: str) -> bool:
        from ddplaunch.schedulers.slurm.lost_nodes import has_stopped_answering

        return has_stopped_answering(host, self._env)

    def log_of_lost_shell(self, host: str) -> str | None:
        from ddplaunch.schedulers.slurm.lost_nodes import log_of_lost_shell

        pattern = log_of_lost_shell(self.job_id, host, self._env)
        return pattern and fill_in(self.log_folder(pattern), {"N": host})

    def cancel(self) -> None:
        from ddplaunch.schedulers.slurm.commands import call

        with contextlib.suppress(LaunchError):
            call(["scancel", self.job_id], self._env)

    def drop_nodes(self, hosts: Sequence[str], say: Callable[[str], None]) -> None:
        from ddplaunch.schedulers.slurm.lost_nodes import drop

        drop(self.job_id, hosts, self._env, say)

    def shell_warning(self) -> str | None:
        is_batch = self._env.get("ENVIRONMENT") == "BATCH" and "SLURM_TASK_PID" in self._env
        if not is_batch or self._env["SLURM_TASK_PID"] == str(os.getpid()):
            return None
        return (
            "the batch script does not exec ddplaunch itself, so a cancel, the time limit or "
            "pre-emption would lose the ranks' last output, the report and any requeue; a wrapper "
            "such as `conda run` may too. Write `exec ddplaunch`."
        )

    def shell(self) -> Shell:
        step = self._step
        if not step:
            return Shell(f"a shell of Slurm job {self.job_id}")
        if not step.on_one_host:
            raise UsageError(
                f"this `srun --pty` shell holds {len(step.hosts)} nodes, but only one of them runs "
                "what you type. Get the shell with `salloc`, or add --standalone to use this node."
            )
        return Shell("an `srun --pty` shell on one node", True, step.size if step.size > 1 else 0)

    def without_starter(self) -> Shell | None:
        """In a container that has no srun, a job of one node runs in place."""
        from shutil import which

        if which("srun", path=self._env.get("PATH")):
            return None
        parts = read_components(self.job_id, self._env)
        if (nodes := sum(part.nodes for part in parts)) > 1:
            raise LaunchError(
                f"job {self.job_id} has {nodes} nodes, but srun is not on PATH here. Put srun "
                "outside the container: `srun apptainer exec IMAGE ddplaunch train.py`."
            )
        reason = f"job {self.job_id} has one node, and there is no srun"
        return Shell(reason, True, parts[0].tasks_per_node[0])

    def starter(self, options: Options, agent: Sequence[str]) -> Starter:
        from ddplaunch.schedulers.slurm import commands, srun_line

        parts = read_components(self.job_id, self._env)
        records = commands.show_job_if_possible(self.job_id, self._env)
        gpus = srun_line.gpus_of(parts, records, self._env)
        others = srun_line.other_gres_of(parts, records)
        return srun_line.plan_step(parts, gpus, options, self._env, agent, others)

    def signal_agents(self, starter_pid: int, number: int) -> Delivery:
        from ddplaunch.schedulers.slurm.commands import signal_step

        return signal_step(self.job_id, starter_pid, number, self._env)

    def sift(self, stderr: bytes) -> tuple[bytes, bytes]:
        if b"srun: " not in stderr:
            return stderr, b""
        shown = re.sub(_SRUN_BLAME, b"", stderr).replace(_NO_BINDING, b"")
        return shown, b"".join(re.findall(_SRUN_BLAME, stderr))
