"""Start a step that gives one task on each node all of that node's GPUs and CPUs."""

import re
from collections.abc import Mapping, Sequence
from shutil import which

from ddplaunch.base.debug import debug
from ddplaunch.base.errors import LaunchError, UsageError
from ddplaunch.base.options import Placement, Recovery
from ddplaunch.base.processes import escape_colons
from ddplaunch.base.ranges import compress_counts
from ddplaunch.schedulers.interface import Delivery, Shell, Starter, StepStarter
from ddplaunch.schedulers.node_count import plan_node_count
from ddplaunch.schedulers.slurm import commands
from ddplaunch.schedulers.slurm.env import SAVED_TASKS, Component, read_components
from ddplaunch.schedulers.torchrun import without_rank_variables

# srun would take these as requests for each task, and silently hand it only a part of its node.
# The last few would divert the output that carries the job's result.
_INHERITED_REQUESTS = re.compile(
    r"(SLURM_(GPUS|GPUS_PER_(TASK|NODE|SOCKET)|NTASKS_PER_(GPU|CORE|SOCKET)|CPUS_PER_(GPU|TASK)"
    r"|GPU_BIND|TRES_BIND|TRES_PER_TASK|DISTRIBUTION|HOSTFILE|ARBITRARY_NODELIST|LABELIO|PTY_PORT"
    r"|EXACT|EXCLUSIVE|MEM_BIND(_\w+)?|STD(OUT|ERR)MODE)|SRUN_(CPUS_PER_TASK|OUTPUT|ERROR))(_(HET|PACK)_GROUP_[0-9]+)?"
)
_DIVERTS_OUTPUT = re.compile(r"-[oe].*|--(output|error)(=.*)?")
# Every agent exits with the job's status, so these lines would blame each node in turn.
_SRUN_BLAME = rb"(?m)^srun: error: \S+: tasks? [\d,-]+: Exited with exit code \d+\n"
_NO_BINDING = b"srun: cluster configuration lacks support for cpu binding\n"  # We asked for none.


class Srun(StepStarter):
    def __init__(self, job_id: str, env: Mapping[str, str]) -> None:
        self._job_id, self._env = job_id, env

    def without_command(self) -> Shell | None:
        """Run a job of one node in place if srun is missing, as in a container."""
        if which("srun", path=self._env.get("PATH")):
            return None
        parts = read_components(self._job_id, self._env)
        if (nodes := sum(part.nodes for part in parts)) > 1:
            raise LaunchError(
                f"job {self._job_id} has {nodes} nodes, but srun is not on PATH here. Put srun "
                "outside the container: `srun apptainer exec IMAGE ddplaunch train.py`."
            )
        reason = f"job {self._job_id} has one node, and there is no srun"
        return Shell(reason, True, parts[0].tasks_per_node[0])

    def plan(self, placement: Placement, recovery: Recovery, agent: Sequence[str]) -> Starter:
        parts = read_components(self._job_id, self._env)
        records = commands.show_job_if_possible(self._job_id, self._env)
        gpus, others = [], []  # `others` is what a node has besides GPUs, such as `nic:8`.
        for group, part in enumerate(parts):
            record = _record_of(part, records)
            gres = record.get("JOB_GRES")
            gpus.append(guess_gpus(part, group, self._env) if gres is None else count_gpus(gres))
            names = re.findall(r"gres[:/](?!gpu\b)([^,]+)", record.get("TresPerNode", ""))
            others.append(",".join(names).replace("=", ":"))
        return plan_step(parts, gpus, placement, recovery, self._env, agent, others)

    def signal_agents(self, starter_pid: int, number: int) -> Delivery:
        """Have Slurm signal an srun's step, since srun would answer TERM by killing its tasks."""
        try:
            steps = re.split(r"(?m)^StepId=", commands.show("step", self._job_id, self._env))
            by_starter = re.compile(rf"SrunHost:Pid=\S*:{starter_pid}\b")
            ours = [step.split()[0] for step in steps if by_starter.search(step)]
            if not ours:
                return "no agents"
            commands.call(["scancel", f"--signal={number}", *ours], self._env)
        except commands.ControllerAway as error:
            debug(f"cannot signal the step yet: {error}")
            return "try again"
        except LaunchError as error:  # The job is ending, and its steps have had their signal.
            debug(f"did not signal the step: {error}")
            return "no agents"
        return "sent"

    def filter_srun_errors(self, stderr: bytes) -> tuple[bytes, bytes]:
        if b"srun: " not in stderr:
            return stderr, b""
        shown = re.sub(_SRUN_BLAME, b"", stderr).replace(_NO_BINDING, b"")
        return shown, b"".join(re.findall(_SRUN_BLAME, stderr))


def _record_of(component: Component, records: Sequence[Mapping[str, str]]) -> Mapping[str, str]:
    """Return scontrol's record of a component.

    A heterogeneous job shows all its parts, and an array task shows one under another id.
    """
    found = (record for record in records if record["JobId"] == component.job_id)
    return next(found, records[0] if len(records) == 1 else {})


def count_gpus(job_gres: str) -> int:
    """Count the GPUs in a JOB_GRES value such as `gpu:a100:4,gpu:v100:0,nic:2`."""
    entries = re.sub(r"\([^)]*\)", "", job_gres).split(",")
    found = (re.fullmatch(r"(?:gres[:/])?gpu(?::.+)?:([0-9]+)", entry) for entry in entries)
    return sum(int(match[1]) for match in found if match)


def guess_gpus(component: Component, group: int, env: Mapping[str, str]) -> int:
    """Estimate a component's GPUs from the variables, for when scontrol cannot be asked."""
    suffix = f"_HET_GROUP_{group}" if "SLURM_HET_SIZE" in env else ""
    tasks = sum(component.tasks_per_node) or component.nodes
    requests = {"GPUS": 1, "GPUS_PER_NODE": component.nodes, "GPUS_PER_TASK": tasks}
    for name, times in requests.items():
        if match := re.search(r"[0-9]+$", env.get(f"SLURM_{name}{suffix}", "")):
            return int(match[0]) * times
    on_node = env.get("SLURM_GPUS_ON_NODE", "")
    return int(on_node) * component.nodes if on_node.isdigit() and group == 0 else 0


def plan_step(
    components: Sequence[Component],
    gpus: Sequence[int],
    placement: Placement,
    recovery: Recovery,
    env: Mapping[str, str],
    command: Sequence[str],
    other_gres: Sequence[str] = (),
) -> Starter:
    """Build the srun line and the environment that run `command` once on each node."""
    nodes = sum(component.nodes for component in components)
    plan_node_count(placement, nodes)  # This is called only for its errors.
    if placement.nnodes not in (None, nodes) and not placement.min_nodes:
        raise UsageError(
            f"{placement.sources['nnodes']}={placement.nnodes}, but the job has {nodes} nodes. "
            f"Drop it, or use a part of the job with `srun -N{placement.nnodes} "
            "--ntasks-per-node=1 ddplaunch ...`."
        )
    srun = ["srun"]
    for group, (component, total) in enumerate(zip(components, gpus, strict=True)):
        srun += [":"] if group else []
        srun += [f"--het-group={group}"] if len(components) > 1 else []
        srun += [f"--nodes={component.nodes}", f"--ntasks={component.nodes}", "--ntasks-per-node=1"]
        # A site's --kill-on-bad-exit would kill the lead before it has reported.
        srun += ["--cpu-bind=none", "--export=ALL", "--kill-on-bad-exit=0"]
        # Nor may the step end with a node, or some time after a lost node's agent has.
        srun += ["--no-kill", "--wait=0"] if recovery.outlives_nodes else []
        srun += [f"--gpus={total}"] if total else []
        # A step that asks for any GRES gets none that it does not name.
        srun += [f"--gres={gres}" for gres in other_gres[group : group + 1] if gres and total]
        srun += [*placement.srun_args, *map(escape_colons, command)]
    tasks = [count for component in components for count in component.tasks_per_node]
    step_env = {
        name: value
        for name, value in without_rank_variables(env).items()
        if not _INHERITED_REQUESTS.fullmatch(name)
    }
    memory = [name for name in step_env if name.startswith("SLURM_MEM_PER_")]
    if len({name.split("_")[3] for name in memory}) > 1:  # One is inherited, and srun refuses both.
        step_env = {name: value for name, value in step_env.items() if name not in memory}
    step_env[SAVED_TASKS] = compress_counts(tasks)
    diverted = any(map(_DIVERTS_OUTPUT.fullmatch, placement.srun_args))
    return Starter(srun, step_env, tasks, sum(gpus), carries_output=not diverted)
