"""What Slurm 22.05, 24.11 and 26.05 export in each shape, given to the pure planning functions."""

import json

import pytest
from support.processes import ROOT

from ddplaunch.detect.machine import Machine, read_gpus
from ddplaunch.errors import UsageError
from ddplaunch.options import read_options
from ddplaunch.plan.assign import plan_ranks
from ddplaunch.plan.devices import plan_devices
from ddplaunch.plan.members import Member
from ddplaunch.plan.rank_config import Assignment, plan_configs, rank_variables
from ddplaunch.plan.shape import plan_launch
from ddplaunch.schedulers.slurm.env import read_components
from ddplaunch.schedulers.slurm.inherited import without_inherited
from ddplaunch.schedulers.slurm.srun_line import guess_gpus, plan_step

CASES = sorted((ROOT / "tests/cases/slurm-env").glob("*/*.json"))
OPTIONS = read_options({}, {})


def cases(*patterns):
    chosen = [path for path in CASES if any(path.match(f"{each}.json") for each in patterns)]
    assert chosen
    return pytest.mark.parametrize("path", chosen, ids=lambda p: f"{p.parent.name}/{p.stem}")


def configure_everyone(path, as_rank):
    """Each process's seats and variables, as a roll call among them would give."""
    members, plans = [], []
    for number, process in enumerate(json.loads(path.read_text())["processes"]):
        env, host = process["env"], process["host"]
        launch = plan_launch(OPTIONS, env, as_rank)
        local = plan_devices(launch, OPTIONS, Machine(host, 8, None, read_gpus(env, 0, 0)))
        claims = {
            name: getattr(launch, name)
            for name in ("whole_node", "node_rank", "rank", "local_rank")
        }
        gpus = [device.gpu_id for device in local.devices]
        members.append(Member(host, host, str(number), launch.size, gpus, **claims))
        plans.append((process, launch, local))
    assert {launch.size for _, launch, _ in plans} == {len(plans)}
    assert len({(launch.identity, launch.ports, launch.lead_host) for _, launch, _ in plans}) == 1
    for (process, _, local), layout in zip(plans, plan_ranks(members), strict=True):
        assignment = Assignment(layout, "", 0, None, {}, "")
        for config, device in zip(
            plan_configs(assignment, local, OPTIONS, 0), local.devices, strict=True
        ):
            yield (
                process,
                config,
                rank_variables(config, device, assignment, OPTIONS, process["env"]),
            )


@cases("*")
def test_init_finds_the_recorded_answer(path):
    for process, config, _ in configure_everyone(path, as_rank=True):
        right = process["right_for_init"]
        assert {name: getattr(config, name) for name in right} == right


@cases("*")
def test_no_recorded_variable_is_taken_for_an_inherited_one(path):
    for process in json.loads(path.read_text())["processes"]:
        env = {**process["env"], "ENVIRONMENT": "BATCH"}
        assert without_inherited(env) == env


@cases("srun-cyclic", "srun-arbitrary", "srun-uneven", "srun-heterogeneous", "srun-*-per-gpu")
def test_agents_that_are_several_to_a_node_keep_slurms_rank(path):
    for process, _, variables in configure_everyone(path, as_rank=False):
        for name in ("PROCID", "LOCALID", "GTIDS", "STEP_NUM_TASKS", "STEP_TASKS_PER_NODE"):
            assert variables[f"SLURM_{name}"] == process["env"][f"SLURM_{name}"]


@cases("srun-task-per-node")
def test_agent_with_a_whole_node_runs_a_rank_for_each_gpu(path):
    configs = [config for _, config, _ in configure_everyone(path, as_rank=False)]
    assert [(s.rank, s.gpu, s.backend) for s in configs] == [(n, n % 2, "nccl") for n in range(4)]


@cases("srun-gpus-per-task")
def test_task_with_its_own_gpu_has_local_rank_0_in_its_variables(path):
    for process, config, variables in configure_everyone(path, as_rank=False):
        assert (config.gpu, variables["LOCAL_RANK"], variables["SLURM_LOCALID"]) == (0, "0", "0")
        assert (config.local_rank, config.backend) == (
            process["right_for_init"]["local_rank"],
            "nccl",
        )


SHELLS = {
    "batch-shell": ([2, 2], 4),
    "batch-shell-array": ([0], 0),
    "batch-shell-exclusive": ([0, 0], 8),
    "batch-shell-gpus-only": ([0, 0], 8),
    "batch-shell-gpus-per-task": ([2, 2], 4),
    "batch-shell-heterogeneous": ([0, 2, 2], 1),
    "batch-shell-uneven-gpus": ([0, 0], 5),
    "salloc-shell": ([0, 0], 0),
}


@cases("batch-*", "salloc-*")
def test_shell_starts_a_step_with_the_tasks_that_were_asked_for(path):
    env = json.loads(path.read_text())["processes"][0]["env"]
    launch = plan_launch(OPTIONS, env)
    parts = read_components(launch.job, env)
    gpus = [guess_gpus(part, group, env) for group, part in enumerate(parts)]
    step = plan_step(parts, gpus, OPTIONS, env, ["agent"])
    assert (launch.shape, step.tasks_per_node, step.gpus) == ("shell", *SHELLS[path.stem])
    assert not [
        name for name in step.env if name.endswith(("PER_TASK", "TRES_BIND", "_GPUS_PER_NODE"))
    ]


@cases("pty-shell")
def test_pty_shell_over_two_nodes_is_refused(path):
    with pytest.raises(UsageError, match="salloc"):
        plan_launch(OPTIONS, json.loads(path.read_text())["processes"][0]["env"])
