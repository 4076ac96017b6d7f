"""Every launch shape on a real Slurm: this machine's, and 24.11."""

import re
import shlex
from pathlib import Path

import pytest
from support.cluster import shell
from support.processes import EXAMPLES, UNTIL_GO, ddplaunch, succeeded, write
from support.ranks import WHERE, column, ranks_seen

pytestmark = pytest.mark.local

LAUNCH = shell("ddplaunch", WHERE)
PYTHON = shell("python", WHERE)
ON_CPU = {"DDPLAUNCH_DEVICE": "cpu"}  # the GPUs are placeholders


@pytest.fixture(params=["cluster", pytest.param("newer_cluster", marks=pytest.mark.soak)])
def slurm(request):
    return request.getfixturevalue(request.param)


def run_job(slurm, options, body):
    return slurm.submit(options, body, ".", ON_CPU).finish()


def nodes_of(ranks):
    """Each rank's host as a letter: A is the first of the job's nodes that has a rank."""
    hosts = sorted(set(column(ranks, "host")))
    return "".join("ABCD"[hosts.index(host)] for host in column(ranks, "host"))


def assert_variables_agree(ranks):
    hosts = column(ranks, "host")
    for rank in ranks:
        env, neighbours = rank["env"], [r for r in ranks if r["host"] == rank["host"]]
        assert rank["local_rank"] == neighbours.index(rank)
        assert rank["local_world_size"] == len(neighbours) == int(env["LOCAL_WORLD_SIZE"])
        assert (rank["node_rank"], rank["num_nodes"]) == (int(env["SLURM_NODEID"]), len(set(hosts)))
        assert env["RANK"] == env["SLURM_PROCID"] == str(rank["rank"])
        assert env["LOCAL_RANK"] == env["SLURM_LOCALID"] == str(rank["local_rank"])
        assert env["WORLD_SIZE"] == env["SLURM_NTASKS"] == env["SLURM_STEP_NUM_TASKS"]
        assert env["SLURM_GTIDS"] == ",".join(map(str, column(neighbours, "rank")))
        assert "DDPLAUNCH_SECRET" not in env


@pytest.mark.parametrize(
    ("options", "body", "nodes"),
    [
        ("-N2 -n5 -c2", LAUNCH, "AAAAB"),
        ("-N1 --gres=gpu:1 : -N1 --ntasks-per-node=2", LAUNCH, "ABB"),
        ("-N1 --array=7 --gres=gpu:2", LAUNCH, "AA"),
        ("-N2 --ntasks-per-node=1 --gres=gpu:2", f"srun {LAUNCH}", "AABB"),
        ("-N2 --ntasks-per-node=2", f"srun -n3 -m cyclic {LAUNCH}", "ABA"),
        ("-N3 --ntasks-per-node=2", f"srun -N2 -n2 -r1 {LAUNCH}", "AB"),
        (
            "-n4 --ntasks-per-node=2 -w gpu08,gpu09",
            f"srun -n3 -m arbitrary -w gpu09,gpu08,gpu08 {PYTHON}",
            "BAA",
        ),
        ("-N1 --gres=gpu:1 : -N1 --ntasks-per-node=2", f"srun --het-group=0,1 {PYTHON}", "ABB"),
    ],
    ids=[
        "uneven",
        "heterogeneous",
        "array",
        "task-a-node",
        "cyclic",
        "some-nodes",
        "init-arbitrary",
        "init-heterogeneous",
    ],
)
def test_ranks_land_where_slurm_put_them(slurm, options, body, nodes):
    ranks = ranks_seen(run_job(slurm, options, body))
    assert nodes_of(ranks) == nodes
    assert_variables_agree(ranks)


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        ("-N2 --gres=gpu:2", [2, 2]),
        ("-N2 --gpus-per-node=3 --cpus-per-gpu=2 --export=NONE", [3, 3]),
        ("-N2 --ntasks-per-node=2 --gpus-per-task=1 -c2", [2, 2]),
        ("-N2 --gpus=5", [1, 4]),
        ("-N2 --exclusive --gres=gpu:4", [4, 4]),
    ],
)
def test_one_rank_for_every_allocated_gpu(slurm, options, gpus):
    program = shlex.quote('echo "$SLURMD_NODENAME $LOCAL_RANK $CUDA_VISIBLE_DEVICES"')
    exports = "".join(f"export {name}={slurm.env[name]}\n" for name in ("PATH", "SLURM_CONF"))
    result = run_job(
        slurm, options, f"{exports}ddplaunch --device auto --no-python sh -c {program}"
    )
    assert result.status == 0, result.out
    nodes = {}
    for host, local_rank, visible in re.findall(r"(?m)^(gpu\d+) (\d) (\S+)$", result.out):
        nodes.setdefault((host, len(visible.split(","))), []).append(int(local_rank))
    assert sorted((count, sorted(ranks)) for (_, count), ranks in nodes.items()) == [
        (count, list(range(count))) for count in gpus
    ]
    assert "backend nccl" in result.out


@pytest.mark.full
def test_salloc_shell_starts_the_step_from_the_login_node(slurm):
    result = slurm.run("head", "salloc", "-N2", "--gres=gpu:2", "ddplaunch", WHERE, env=ON_CPU)
    assert nodes_of(ranks_seen(result)) == "AABB"
    assert (
        len(re.findall(r"ddplaunch: 4 ranks on 2 nodes, backend gloo, interface ib0", result.err))
        == 1
    )


@pytest.mark.full
def test_pty_shell_runs_one_node_in_place_and_refuses_several(slurm):
    def in_terminal(options):
        command = f"srun {options} --pty {LAUNCH}"
        return slurm.run("head", "script", "-qec", command, "/dev/null", env=ON_CPU)

    assert nodes_of(ranks_seen(in_terminal("-N1 -n2"))) == "AA"
    refused = in_terminal("-N2")
    assert refused.status == 2
    assert "salloc" in refused.out


@pytest.mark.soak
@pytest.mark.parametrize("inner", [LAUNCH, f"srun -n2 {LAUNCH}"], ids=["shell", "srun"])
def test_job_submitted_from_a_pty_shell_is_not_taken_for_that_shell(slurm, inner):
    write(
        "job.sh",
        f"#!/bin/sh\nunset SLURM_MEM_PER_NODE SLURM_CPU_BIND\n{inner}"
        if "srun" in inner
        else f"#!/bin/sh\n{inner}",
    )
    command = "srun --mem=100 --pty sbatch -N2 --mem-per-cpu=10 --wait job.sh"
    assert nodes_of(ranks_seen(slurm.run("head", "script", "-qec", command, "/dev/null"))) == "AB"


@pytest.mark.full
def test_job_submitted_by_a_rank_is_not_taken_for_that_rank(cluster):
    write("job.sh", f"#!/bin/sh\n{LAUNCH}")
    submit = shlex.quote("[ $RANK = 1 ] || sbatch -N2 --wait job.sh")
    assert (
        nodes_of(ranks_seen(run_job(cluster, "-N2", f"ddplaunch --no-python sh -c {submit}")))
        == "AB"
    )


@pytest.mark.full
def test_two_steps_at_once_form_two_groups(slurm):
    steps = [f"WHERE_NAME={name} srun -N2 -n2 --exact {LAUNCH} &" for name in "ab"]
    result = run_job(slurm, "-N2 --ntasks-per-node=2", "\n".join([*steps, "wait"]))
    first, second = (ranks_seen(result, name) for name in "ab")
    assert nodes_of(first) == nodes_of(second) == "AB"
    assert first[0]["master_port"] != second[0]["master_port"]


def test_two_launches_from_one_step_need_their_own_ids(cluster):
    def in_one_step(first, second):
        hold = f"--no-python sh -c 'echo $TORCHELASTIC_RUN_ID $RANK; {UNTIL_GO}'"
        both = f"ddplaunch {first} {hold} & ddplaunch {second} {hold}; wait"
        return cluster.submit("-N2", shell("srun", "sh", "-c", both), ".")

    mixed, apart = in_one_step("", ""), in_one_step("--rdzv-id=a", "--rdzv-id=b")
    mixed.wait_for("Give each its own --rdzv-id.", 2)
    for line in ("a 0", "a 1", "b 0", "b 1"):
        apart.wait_for(f"{line}\n")
    write("go", "")
    assert apart.finish().status == 0


@pytest.mark.full
def test_container_without_slurms_commands(cluster):
    hidden = f'env PATH="$(dirname "$(command -v ddplaunch)")" {LAUNCH}'
    assert nodes_of(ranks_seen(run_job(cluster, "-N2 --gres=gpu:1", f"srun {hidden}"))) == "AB"
    assert nodes_of(ranks_seen(run_job(cluster, "-N1 -n2", hidden))) == "AA"
    refused = run_job(cluster, "-N2", hidden)
    assert refused.status == 1
    assert "Put srun outside the container" in refused.out


@pytest.mark.full
def test_srun_without_scontrol_still_gets_every_gpu(cluster):
    body = 'mkdir bin; ln -s "$(command -v srun)" "$(command -v ddplaunch)" bin; PATH=$PWD/bin '
    result = run_job(cluster, "-N2 --ntasks-per-node=2 --gpus-per-task=1", body + LAUNCH)
    assert column(ranks_seen(result), "CUDA_VISIBLE_DEVICES") == ["0,1"] * 4


@pytest.mark.full
def test_job_in_arbitrary_order_keeps_its_task_counts(cluster, tmp_path):
    (tmp_path / "hosts").write_text("gpu09\ngpu08\ngpu08\n")
    job = cluster.submit("-m arbitrary -n3", LAUNCH, ".", {"SLURM_HOSTFILE": tmp_path / "hosts"})
    assert nodes_of(ranks_seen(job.finish())) == "AAB"


def test_habitual_exports_and_torchruns_flags_change_nothing(cluster):
    body = f"""
    export MASTER_ADDR=$(scontrol show hostnames | head -n1) MASTER_PORT=29500 WORLD_SIZE=2
    srun ddplaunch --nnodes=2 --nproc_per_node=2 --rdzv_id=7 \\
        --rdzv_endpoint=$MASTER_ADDR:29511 {WHERE}
    """
    ranks = ranks_seen(run_job(cluster, "-N2", body))
    assert nodes_of(ranks) == "AABB"
    assert ranks[0]["master_addr"].startswith("10.77.")


def test_init_in_a_batch_shell_warns_that_it_runs_alone(cluster):
    result = run_job(cluster, "-N2 --ntasks-per-node=2", PYTHON)
    assert len(ranks_seen(result)) == 1
    assert re.search(r"room for 4 tasks.*`srun python train.py`", result.out)


def test_missing_script_starts_no_step(cluster):
    result = run_job(
        cluster, "-N2", "ddplaunch typo.py; echo status $?; srun printenv SLURM_STEP_ID"
    )
    assert result.out.splitlines()[1:] == ["status 2", "0", "0"]
    assert "no script 'typo.py'" in result.out


def test_more_ranks_than_gpus_on_one_node_ends_every_node(cluster):
    result = cluster.submit("-N2 --gpus=5", f"ddplaunch --nproc-per-node 2 {WHERE}", ".").finish()
    assert result.status == 1
    assert re.fullmatch(
        r"ddplaunch: error: .*gpu\d+ would run 2 ranks on 1 GPUs.*cpu\.\n", result.out
    )


def test_dry_run_in_a_batch_shell_shows_the_srun_line(cluster):
    result = run_job(cluster, "-N2 --exclusive --gres=gpu:4", f"ddplaunch --dry-run {WHERE}")
    assert re.search(
        r"srun --nodes=2 --ntasks=2 .*--gpus=8 \S+ -m ddplaunch \S+where.py", result.out
    )


@pytest.mark.core
def test_example_trains_on_two_nodes_with_forked_ranks_as_one_process_does(cluster):
    def losses(result):
        assert result.status == 0, result.out + result.err
        return [float(loss) for loss in re.findall(r"loss (\S+)", result.out)]

    train = [EXAMPLES / "train.py", "--steps", "30"]
    body = f"{shell('ddplaunch', '--dry-run', *train)}\n{shell('ddplaunch', *train)}"
    result = run_job(cluster, "-N2 --ntasks-per-node=2", body)
    assert re.search(r"(?m)^start +fork", result.out)
    assert "spawned" not in result.out + result.err
    assert len(set(re.findall(r"rank \d of 4 on (gpu\d+)", result.out))) == 2
    assert losses(result)[-1] < 0.7 * losses(result)[0]
    alone = ddplaunch(*train, env={"OMP_NUM_THREADS": 1})
    assert losses(result) == pytest.approx(losses(alone), abs=1e-4)


def test_dry_run_keeps_the_scripts_own_flags_in_the_srun_line(cluster):
    body = shell("ddplaunch", "--dry-run", write("t.py", ""), "--json", "--dry-run")
    log = succeeded(cluster.submit("-N2", body, ".").finish()).out
    assert f"-m ddplaunch {Path('t.py').absolute()} --json --dry-run\n" in log
