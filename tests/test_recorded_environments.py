"""What Slurm 22.05, 24.11 and 26.05 export in each shape, given to the pure planning functions."""

import json

import pytest
from support.processes import ROOT

from ddplaunch import schedulers
from ddplaunch.base.errors import UsageError
from ddplaunch.base.options import read_options
from ddplaunch.comms.rendezvous.member import describe_member
from ddplaunch.detect.machine import Machine, read_gpus
from ddplaunch.plan.assign import Site, assign
from ddplaunch.plan.devices import plan_devices
from ddplaunch.plan.network import InterfaceSettings
from ddplaunch.plan.prepare import Setup
from ddplaunch.plan.rank_config import plan_configs, rank_variables
from ddplaunch.plan.shape import plan_launch
from ddplaunch.schedulers.slurm.env import read_components
from ddplaunch.schedulers.slurm.inherited import without_inherited
from ddplaunch.schedulers.slurm.srun_line import guess_gpus, plan_step

pytestmark = pytest.mark.unit

CASES = sorted((ROOT / "tests/cases/slurm-env").glob("*/*.json"))
OPTIONS = read_options({}, {})


def cases(*patterns):
    chosen = [path for path in CASES if any(path.match(f"{each}.json") for each in patterns)]
    assert chosen
    return pytest.mark.parametrize("path", chosen, ids=lambda p: f"{p.parent.name}/{p.stem}")


def launch_in(env, as_rank=False):
    return plan_launch(OPTIONS, env, schedulers.detect(env), as_rank)


def configure_everyone(path, as_rank):
    """Each process's configurations and variables, as a rendezvous among them would give."""
    processes, setups = json.loads(path.read_text())["processes"], []
    for process in processes:
        env, host = process["env"], process["host"]
        launch = launch_in(env, as_rank)
        local = plan_devices(
            launch,
            OPTIONS.placement,
            Machine(host, 8, None, read_gpus(env, launch.allocation.grant(), 0, 0)),
        )
        setups.append(Setup(launch, OPTIONS, env, host, local))
    launches = [setup.launch for setup in setups]
    assert {launch.size for launch in launches} == {len(setups)}
    assert len({(launch.identity, launch.ports, launch.lead_host) for launch in launches}) == 1
    members = [describe_member(setup)._replace(network_id=setup.host) for setup in setups]
    site = Site("run", "launch", "", 0, {m.token: InterfaceSettings("lo", {}) for m in members})
    for process, setup, assignment in zip(processes, setups, assign(members, site), strict=True):
        configs = plan_configs(setup, assignment, 0)
        for config, device in zip(configs, setup.local.devices, strict=True):
            yield process, config, rank_variables(setup, config, device, assignment)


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
    launch = launch_in(env)
    parts = read_components(launch.allocation.job_id, env)
    gpus = [guess_gpus(part, group, env) for group, part in enumerate(parts)]
    step = plan_step(parts, gpus, OPTIONS.placement, OPTIONS.recovery, env, ["agent"])
    assert (launch.shape, step.tasks_per_node, step.gpus) == ("shell", *SHELLS[path.stem])
    assert not [
        name for name in step.env if name.endswith(("PER_TASK", "TRES_BIND", "_GPUS_PER_NODE"))
    ]


@cases("pty-shell")
def test_pty_shell_over_two_nodes_is_refused(path):
    with pytest.raises(UsageError, match="salloc"):
        launch_in(json.loads(path.read_text())["processes"][0]["env"])
