"""Read the facts of a Slurm job from its variables."""

import functools
import re
from collections.abc import Mapping

from ddplaunch.base import parsing
from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError, UsageError
from ddplaunch.detect.machine import Grant
from ddplaunch.schedulers.interface import Advice, Allocation, RankPlace, Shell, Task
from ddplaunch.schedulers.slurm import inherited
from ddplaunch.schedulers.slurm.env import read_components, read_job_id, read_step
from ddplaunch.schedulers.slurm.file_names import NO_TASK, fill_in
from ddplaunch.schedulers.slurm.job_control import SlurmJob
from ddplaunch.schedulers.slurm.srun_line import Srun


def detect(env: Mapping[str, str]) -> Allocation | None:
    return Slurm(env) if "SLURM_JOB_ID" in env else None


class Slurm(Allocation):
    signals_every_process = True
    grace_s = 600  # This is above sites' KillWait, so Slurm's own KILL comes first.
    advice = Advice(
        leave_out="leave it out with --exclude",
        more_memory="Ask for more with --mem, or load less",
        more_cpus="Ask Slurm for more, as with --cpus-per-gpu=4",
        who_kills="Slurm does so when a job exceeds --mem",
        who_terminates="a cancel, the time limit or pre-emption",
        without_outer_launcher=(
            "a lost node stays in this job, which Slurm requeues or ends once that node is DOWN. "
            "To keep it, write `ddplaunch`, with no srun and no --output in --srun-args."
        ),
    )

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self.job_id = read_job_id(env)
        self.requeues = parsing.variable(env, "SLURM_RESTART_COUNT", parsing.index) or 0
        self.job = SlurmJob(self.job_id, self.requeues, env, self.log_folder)
        self.steps = Srun(self.job_id, env)
        # A batch script's srun runs on the job's first node, which is often the lead.
        self.lead_names = [env.get("SLURM_LAUNCH_NODE_IPADDR", "")]
        # The other tasks of a step with a terminal do not run what is typed here.
        self._has_terminal = "SLURM_PTY_PORT" in env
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

    def memory_bytes(self) -> int:
        names = ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
        texts = (self._env.get(f"SLURM_{name}", "") for name in names)
        per_node, per_cpu, cpus = (int(text) if text.isdecimal() else 0 for text in texts)
        return (per_node or per_cpu * cpus) << 20

    def job_words(self) -> list[str]:
        task = self.log_folder("%A_%a") if "SLURM_ARRAY_TASK_ID" in self._env else self.job_id
        own = f"job {self.job_id}" if task == self.job_id else f"job {self.job_id} ({task})"
        return [own, f"requeue {self.requeues}"] if self.requeues else [own]

    def job_name(self) -> str:
        return f"job {self.log_folder('%A_%a') if self.array_id() else self.job_id}"

    def array_id(self) -> str | None:
        return self._env.get("SLURM_ARRAY_JOB_ID")

    def array_task(self) -> str:
        return self._env.get("SLURM_ARRAY_TASK_ID", "")

    def run_id(self) -> str:
        cluster = re.sub(r"[^\w.-]", "_", self._env.get("SLURM_CLUSTER_NAME") or "slurm")
        return f"{cluster}-{self._env['SLURM_JOB_ID']}"

    def log_folder(self, pattern: str) -> str:
        env = self._env
        known = {
            "j": env["SLURM_JOB_ID"],
            "J": env["SLURM_JOB_ID"],
            "A": env.get("SLURM_ARRAY_JOB_ID", env["SLURM_JOB_ID"]),
            "a": env.get("SLURM_ARRAY_TASK_ID", NO_TASK),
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

    def idle_tasks_warning(self) -> str | None:
        with ignoring(LaunchError):
            parts = read_components(self.job_id, self._env)
            tasks = sum(sum(part.tasks_per_node) or part.nodes for part in parts)
            if tasks > 1 and not self._has_terminal:
                return (
                    f"job {self.job_id} has room for {tasks} tasks, but this process runs alone. "
                    "Start it with `ddplaunch train.py` or `srun python train.py`."
                )
        return None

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
