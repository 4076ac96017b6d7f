"""Bad input gets one line that names the cause and ends with the fix."""

import pytest
from support.processes import ddplaunch, run, write

pytestmark = pytest.mark.local

ENDPOINT = {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
TASK = {
    "SLURM_JOB_ID": "1",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_TASKS_PER_NODE": "2",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
}


def assert_one_line(result, cause, fix):
    (line,) = result.err.splitlines()
    assert line.startswith("ddplaunch: error: ")
    assert cause in line
    assert fix in line.partition(cause)[2]
    assert result.out == ""


@pytest.mark.parametrize(
    ("words", "cause", "fix"),
    [
        ("", "no script was given", "--help"),
        ("typo.py", "no script 'typo.py'", "Check the path."),
        ("python t.py", "no script 'python'", "--no-python"),
        ("-m no.such", "no module 'no.such'", "install"),
        ("--no-python t.py", "no program on PATH", "executable"),
        (
            "--nprocs-per-node 2 t.py",
            "--nprocs-per-node is no option",
            "Did you mean --nproc-per-node?",
        ),
        ("--nproc_per_node 0 t.py", "--nproc-per-node='0'", "from 1"),
        ("--nnodes 4:2 t.py", "--nnodes='4:2'", "MIN:MAX such as 2:4"),
        ("--spare-nodes 1 t.py", "leaves none of the job's 1 node", "Ask for more nodes"),
        ("--nnodes 2:3 --spare-nodes 2 --master-addr a t.py", "2 of them spare", "Lower that"),
        ("--nnodes 2 t.py", "needs a place to meet", "--rdzv-endpoint"),
        ("--nnodes 2 --node_rank 2 t.py", "--node-rank=2", "from 0 to 1"),
        ("--nnodes 2 --rdzv_backend etcd t.py", "--rdzv-backend=etcd", "c10d"),
        ("--devices 0,0 --nproc-per-node 3 t.py", "--devices contradicts --nproc-per-node", "drop"),
        ("--srun-args --mpi=none t.py", "--srun-args needs a value", "--srun-args="),
        ("--log-dir t.py/logs t.py", "cannot make 't.py/logs'", "Name a folder"),
        ("--timeout soon t.py", "--timeout='soon'", "such as 90"),
    ],
)
def test_wrong_command_line(words, cause, fix):
    write("t.py", "print('ran')")
    result = ddplaunch(*words.split())
    assert result.status == 2
    assert_one_line(result, cause, fix)


@pytest.mark.parametrize(
    ("env", "cause", "fix"),
    [
        ({**ENDPOINT, "RANK": 4, "WORLD_SIZE": 4}, "RANK=4 does not fit WORLD_SIZE=4", "0 to 3"),
        ({**ENDPOINT, "RANK": 0, "WORLD_SIZE": "four"}, "WORLD_SIZE='four'", "whole number"),
        ({"RANK": 0, "WORLD_SIZE": 2}, "not MASTER_ADDR, MASTER_PORT", "unset RANK, WORLD_SIZE"),
        (
            {**ENDPOINT, "RANK": 0, "WORLD_SIZE": 2, "MASTER_PORT": 70000},
            "MASTER_PORT='70000'",
            "65535",
        ),
        (
            {**ENDPOINT, "RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "host:29500"},
            "MASTER_ADDR='host:29500'",
            "no port",
        ),
        ({"DDPLAUNCH_DEVICE": "gpu"}, "DDPLAUNCH_DEVICE='gpu'", "cuda"),
        ({"PET_NNODES": "0:2"}, "PET_NNODES='0:2'", "MIN:MAX"),
        ({**TASK, "SLURM_STEP_NODELIST": "gpu[08-"}, "SLURM_STEP_NODELIST='gpu[08-'", "gpu[08-11]"),
        ({**TASK, "SLURM_STEP_NODELIST": "n[1-100001]"}, "SLURM_STEP_NODELIST", "100,000"),
        ({**TASK, "SLURM_PROCID": 2}, "SLURM_PROCID=2 contradicts", "as srun sets them"),
        ({**TASK, "SLURM_LOCALID": None}, "not SLURM_LOCALID", "unset SLURM_JOB_ID"),
        ({**TASK, "RANK": 1}, "RANK=1 contradicts SLURM_PROCID=0", "Unset RANK."),
    ],
)
def test_wrong_variables(env, cause, fix):
    result = ddplaunch(write("t.py", "print('ran')"), env=env)
    assert result.status == 2
    assert_one_line(result, cause, fix)


def test_init_says_the_same_with_no_traceback():
    result = run(
        "python", "-c", "import ddplaunch; ddplaunch.init()", env={"RANK": 4, "WORLD_SIZE": 4}
    )
    assert result.status != 0
    assert_one_line(result, "RANK=4 does not fit WORLD_SIZE=4", "0 to 3")
