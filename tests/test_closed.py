"""Others cannot join a launch or use its store, and no node trains alone unasked."""

import re
import stat
from pathlib import Path

import pytest
from support.meetings import ENDPOINT, TELL, errors, launch_line, told
from support.processes import ddplaunch, run, succeeded, write

pytestmark = pytest.mark.local

HOLDS = """
    import os, time, ddplaunch, torch.distributed as dist
    ctx = ddplaunch.init()
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store.set(str(ctx.rank), "x" * 3_000_000)
    print("store", ctx.master_addr, ctx.master_port, len(store.get(str(1 - ctx.rank))), flush=True)
    while not os.path.exists("go"):
        time.sleep(0.05)
"""
# These are the store's greeting and a question for the number of its keys.
VISITS = """
    import socket, sys
    try:
        with socket.create_connection((sys.argv[1], sys.argv[2])) as store:
            store.sendall(b"\\0" + (0x3C85F7CE).to_bytes(4, "little") + b"\\7")
            print("answered" if store.recv(8) else "closed")
    except ConnectionError:
        print("closed")
"""


@pytest.mark.parametrize("launcher", ["ddplaunch", "srun python"])
def test_store_serves_the_runs_own_machines_and_no_other(cluster, launcher):
    job = cluster.submit("-N2 -w gpu08,gpu09", f"{launcher} {write('t.py', HOLDS)}", ".")
    job.wait_for(" 3000000", 2)
    address, port = re.search(r"store (\S+) (\d+)", job.log).groups()
    visits = {
        (host, at): cluster.run(host, "python", write("visit.py", VISITS), at, port).out.strip()
        for host, at in [("gpu09", address), ("gpu10", address), ("gpu10", "10.77.0.2")]
    }
    write("go", "")
    assert list(visits.values()) == ["answered", "closed", "closed"]
    succeeded(job.finish())


def test_hosts_meet_by_the_key_in_their_home_and_another_users_launch_is_refused(hosts):
    def start(host, home):
        return hosts.start(
            host, "ddplaunch", "--nnodes=2", *ENDPOINT, *TELL, env={"HOME": Path(home).absolute()}
        )

    lead = start("gpu08", "ours")
    assert "the same DDPLAUNCH_SECRET" in errors(start("gpu10", "theirs").finish())[0]
    assert told(start("gpu09", "ours").finish(), lead.finish())["host"] == ["gpu08", "gpu09"]
    key = Path("ours/.config/ddplaunch/key")
    assert (stat.S_IMODE(key.stat().st_mode), list(key.parent.iterdir())) == (0o600, [key])
    key.chmod(0o644)
    assert "not private" in errors(start("gpu08", "ours").finish())[0]


def test_tasks_that_share_no_home_all_end_at_once_with_the_fix(cluster):
    line = f"srun sh -c 'HOME=$PWD/home$SLURM_PROCID exec \"$@\"' sh {launch_line()}"
    assert "the same DDPLAUNCH_SECRET" in errors(cluster.submit("-N2", line, ".").finish())[0]


JOINED = {
    "SkyPilot": lambda n: {"SKYPILOT_NODE_IPS": "10.77.0.2\n10.77.0.3", "SKYPILOT_NODE_RANK": n},
    "SageMaker": lambda n: {"SM_HOSTS": '["gpu08","gpu09"]', "SM_CURRENT_HOST": f"gpu0{8 + n}"},
}


@pytest.mark.parametrize("scheduler", JOINED)
def test_nodes_that_know_their_place_form_one_world(hosts, scheduler):
    line = ["ddplaunch", "--nproc-per-node=2", *TELL]
    started = [hosts.start(hosts.nodes[n], *line, env=JOINED[scheduler](n)) for n in (1, 0)]
    assert told(*(each.finish() for each in started))["host"] == ["gpu08"] * 2 + ["gpu09"] * 2


def test_init_joins_them_too(hosts):
    script = write("t.py", "import ddplaunch; c = ddplaunch.init(); print(c.rank, c.world_size)")
    started = [
        hosts.start(hosts.nodes[n], "python", script, env=JOINED["SkyPilot"](n)) for n in (0, 1)
    ]
    assert [succeeded(each.finish()).out for each in started] == ["0 2\n", "1 2\n"]


@pytest.mark.unit
@pytest.mark.parametrize(
    ("env", "line"),
    [
        ({"PBS_NODEFILE": "pbs"}, "--hosts 'n[1-2]' SCRIPT"),
        ({"PE_HOSTFILE": "sge"}, "--hosts 'n[1-2]' SCRIPT"),
        ({"LSB_MCPU_HOSTS": "a 4 b 4"}, "--hosts a,b SCRIPT"),
        ({"SKYPILOT_NUM_NODES": 2, "SKYPILOT_NODE_RANK": 1}, "Run `ddplaunch --nnodes 2 --rdzv"),
        ({"SM_HOSTS": '["a","b"]'}, "Run `ddplaunch --nnodes 2 --rdzv-endpoint a "),
        (
            {"PALS_RANKID": 0, "PBS_NODEFILE": "pbs"},
            "Run `ddplaunch --nnodes 2 --rdzv-endpoint n1 ",
        ),
        ({"PALS_RANKID": 0, "PALS_LOCAL_SIZE": 1}, "--nnodes N --rdzv-endpoint"),
    ],
)
def test_node_that_cannot_join_the_others_is_refused_with_the_line_that_works(env, line):
    write("pbs", "n1\nn1\nn2\nn2\n")
    write("sge", "n1 2 all.q@n1 UNDEFINED\nn2 2 all.q@n2 UNDEFINED\n")
    assert line in errors(ddplaunch("--no-python", "true", env=env))[0]
    succeeded(ddplaunch("--standalone", "--no-python", "true", env=env))


@pytest.mark.unit
def test_job_of_one_node_under_another_scheduler_just_runs():
    write("pbs", "n1\nn1\n")
    succeeded(run("env", "PBS_NODEFILE=pbs", "PALS_RANKID=0", "ddplaunch", "--no-python", "true"))
