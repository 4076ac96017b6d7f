"""Who is counted at the rendezvous, and what is said when it cannot be completed."""

import contextlib
import re
import signal
import socket
from pathlib import Path

import pytest
from support.meetings import (
    ENDPOINT,
    TELL,
    await_listener,
    errors,
    launch_line,
    occupy,
    simulated_meeting_s,
    sockets,
    told,
)
from support.processes import succeeded, wait_until, write
from support.ranks import WHERE, column, ranks_seen

pytestmark = pytest.mark.local

TWO = "-N2 -w gpu08,gpu09"


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))


def start(hosts, host, *flags, nnodes=2, env=None):
    return hosts.start(host, "ddplaunch", "--nnodes", nnodes, *ENDPOINT, *flags, *TELL, env=env)


def wrapper(text):
    """A program that runs `text` in each task, and then its arguments."""
    path = write("wrapper", f'#!/bin/sh\n{text}\nexec "$@"\n')
    path.chmod(0o755)
    return path


def await_members(network, count, port=29400):
    def linked():
        return [each for _, each in sockets(network, "gpu08", "established")].count(port) >= count

    wait_until(linked, "members at the lead")


# No rank leaves before all 40 have started, so the 20 stores exist at the same time.
TOGETHER = """--no-python sh -c '
echo $SLURM_JOB_ID.$SLURM_STEP_ID $MASTER_PORT $TORCHELASTIC_RUN_ID $RANK/$WORLD_SIZE >> seen
until [ $(wc -l < seen) = 40 ]; do sleep 0.5; done'"""


def twenty_groups():
    """The store's port in each of the groups that TOGETHER saw."""
    groups = {}
    for line in Path("seen").read_text().splitlines():
        *group, rank = line.split()
        groups.setdefault(tuple(group), set()).add(rank)
    assert list(groups.values()) == [{"0/2", "1/2"}] * 20
    assert [len(set(values)) for values in zip(*groups, strict=True)] == [20] * 3
    return [int(port) for _, port, _ in groups]


@pytest.fixture
def no_store():
    """Variables that spare 20 imports of torch, for stores to which nobody would connect."""
    return {"PYTHONPATH": write("light/torch.py", "import signal\nsignal.pause()").parent}


def test_twenty_steps_at_once_form_twenty_groups_within_a_port_range(cluster, no_store):
    step = f"srun --overlap ddplaunch --port-range 20000-20063 {TOGETHER}"
    body = f"for n in $(seq 20); do {step} || echo failure & done; wait"
    assert "failure" not in cluster.submit(TWO, body, ".", no_store).finish().out
    assert set(twenty_groups()) <= set(range(20000, 20064))


@pytest.mark.full
def test_twenty_jobs_at_once_form_twenty_groups(cluster, no_store):
    partition = "PartitionName=crowd"
    cluster.slurm("scontrol", "create", partition, "Nodes=ALL", "OverSubscribe=FORCE:20")
    try:
        line = f"srun ddplaunch {TOGETHER}"
        for job in [cluster.submit(f"{TWO} -p crowd", line, ".", no_store) for _ in range(20)]:
            succeeded(job.finish())
    finally:
        cluster.reset()
        cluster.slurm("scontrol", "delete", partition)
    assert twenty_groups()


def test_jobs_that_want_the_same_port_do_not_mix(cluster, tmp_path):
    """Each lead waits for its member, and each member tries the other leads' ports too."""
    late = wrapper("until [ $SLURM_PROCID = 0 -o -e come ]; do sleep 0.1; done")
    line = launch_line("--port-range", "20000-20007", f"--srun-args={late}")
    jobs = [
        cluster.submit(TWO, line.replace("echo told", "echo $SLURM_JOB_ID; echo told"), ".")
        for _ in range(4)
    ]

    def leads():
        return sum(port // 10 == 2000 for _, port in sockets(cluster, "gpu08", "listening"))

    wait_until(lambda: leads() == 4, "four leads")
    (tmp_path / "come").touch()
    for job in jobs:
        result = job.finish()
        assert told(result)["host"] == ["gpu08", "gpu09"]
        assert result.out.splitlines().count(job.id) == 2


def test_strangers_servers_on_the_leads_ports_are_passed_over_and_sent_nothing(cluster):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(occupy(cluster, "gpu08", p)) for p in range(20000, 20008)]
        line = launch_line("--port-range", "20000-20009", "--master-port", 20000)
        assert told(cluster.submit(TWO, line, ".").finish())
        heard = []
        for server in servers:
            server.setblocking(False)
            with contextlib.suppress(BlockingIOError), server.accept()[0] as visitor:
                heard.append(visitor.recv(1))
        assert set(heard) == {b""}


@pytest.mark.full
@pytest.mark.parametrize("line", [launch_line(), f"srun python {WHERE}"], ids=["agents", "init"])
def test_nodes_meet_on_another_port_if_master_port_is_taken(cluster, line):
    with occupy(cluster, "gpu08", 29500):
        result = cluster.submit(TWO, line, ".", {"MASTER_PORT": 29500}).finish()
    assert result.status == 0, result.out
    assert "warning: port 29500 (from MASTER_PORT) is taken on gpu08" in result.out


def test_full_port_range_ends_every_node(cluster):
    line = "srun " + launch_line("--port-range", "20000-20001")
    expected = ["gpu08 has no free port from 20000 to 20001. Give a wider --port-range."] * 2
    with occupy(cluster, "gpu08", 20000):
        assert errors(cluster.submit(TWO, line, ".").finish()) == expected  # none for the store
        with occupy(cluster, "gpu08", 20001):
            assert errors(cluster.submit(TWO, line, ".").finish()) == expected


def test_second_launch_at_an_endpoint_is_refused_and_the_first_goes_on(hosts):
    lead = start(hosts, "gpu08", "--rdzv-id", "a")
    await_listener(hosts, "gpu08", 29400)
    other_lead = start(hosts, "gpu08", "--rdzv-id", "b")
    other_member = start(hosts, "gpu10", "--rdzv-id", "b", "--join-timeout", 5)
    assert "belongs to another launch" in errors(other_member.finish())[0]
    assert re.match(r"port 29400 .* is taken on gpu08.*such as \d+", errors(other_lead.finish())[0])
    member = start(hosts, "gpu09", "--rdzv-id", "a")
    assert told(lead.finish(), member.finish())["host"] == ["gpu08", "gpu09"]


JUNK = [
    b"GET / HTTP/1.1\r\n\r\n",
    b"\xff\xfe\x00\n",
    b"[1]\n",
    b"[" * 100_000 + b"\n",
    b'{"kind": "hello"}\n',
    b'{"kind": "give_up", "after_s": 1, "proof": ["\\ud800"]}\n',
    b"x" * (5 << 20),
]


def test_strangers_at_the_lead_are_never_counted_and_hold_up_nobody(hosts):
    lead = start(hosts, "gpu08")
    await_listener(hosts, "gpu08", 29400)
    with contextlib.ExitStack() as stack:

        def visit():
            with hosts.inside("gpu11"):
                return stack.enter_context(socket.create_connection(("10.77.0.2", 29400), 60))

        for junk in JUNK:
            with contextlib.suppress(ConnectionError), visit() as stranger:
                stranger.sendall(junk)
                assert not re.search(rb'"proof":"\w', stranger.makefile("rb").read())
        for _ in range(100):
            visit()
        visit().sendall(b'{"kind": "hel')
        # Were they served in turn, the lead would give each 30 s.
        member = start(hosts, "gpu09", "--join-timeout", 25)
        results = lead.finish(), member.finish()
    assert told(*results)["host"] == ["gpu08", "gpu09"]
    assert len(results[0].err.splitlines()) == 1


def test_host_with_another_secret_is_turned_away_and_the_launch_goes_on(hosts):
    secret = {"DDPLAUNCH_SECRET": "ours"}
    lead = start(hosts, "gpu08", env=secret)
    for env in ({}, {"DDPLAUNCH_SECRET": "theirs"}):
        assert "different secrets" in errors(start(hosts, "gpu10", env=env).finish())[0]
    member = start(hosts, "gpu09", env=secret)
    assert told(lead.finish(), member.finish())["host"] == ["gpu08", "gpu09"]


def test_step_that_we_start_has_a_secret(cluster):
    forgetful = wrapper("[ $SLURM_PROCID = 0 ] || unset DDPLAUNCH_SECRET")
    result = cluster.submit(TWO, launch_line(f"--srun-args={forgetful}"), ".").finish()
    assert "the lead and gpu09 have different secrets" in errors(result)[0]


@pytest.mark.full
def test_lead_names_the_hosts_that_it_waits_for_and_takes_them_when_they_come(cluster, tmp_path):
    late = wrapper("until [ $SLURM_PROCID -lt 2 -o -e come ]; do sleep 0.5; done")
    job = cluster.submit("-N4", launch_line(f"--srun-args={late}"), ".")
    job.wait_for("gpu08 is still waiting for gpu[10-11]")
    (tmp_path / "come").touch()
    assert told(job.finish())["host"] == cluster.nodes


@pytest.mark.full
@pytest.mark.parametrize("line", [launch_line(), f"python {WHERE}"], ids=["agents", "init"])
def test_at_the_join_timeout_every_node_exits_with_the_list(cluster, tmp_path, line):
    absent = wrapper("[ $SLURM_PROCID -lt 2 ] || exit 0")
    job = cluster.submit("-N4", f"srun {absent} {line}", ".", {"DDPLAUNCH_JOIN_TIMEOUT": 8})
    found = errors(job.finish())
    assert len(found) == 2
    assert all("after 8 s, still waiting for gpu[10-11]. " in error for error in found)
    assert not list(tmp_path.glob(".ddplaunch-*"))


def test_cancelled_rendezvous_leaves_no_note(cluster, tmp_path):
    # To a file: srun can end a cancelled step without passing on its last output.
    absent = wrapper("[ $SLURM_PROCID = 0 ] || exec sleep infinity; exec 2>lead.log")
    job = cluster.submit(TWO, f"srun {absent} {launch_line()}", ".")
    wait_until(lambda: list(tmp_path.glob(".ddplaunch-*")), "the lead's note")
    cluster.slurm("scancel", "--signal=TERM", f"{job.id}.0")
    job.finish()
    assert "SIGTERM ended the rendezvous" in Path("lead.log").read_text()
    assert not list(tmp_path.glob(".ddplaunch-*"))


def test_members_name_a_lead_that_never_came(cluster):
    absent = wrapper("[ $SLURM_PROCID != 0 ] || exit 0")
    line = launch_line("--join-timeout", 2, f"--srun-args={absent}")
    (error,) = errors(cluster.submit(TWO, line, ".").finish())
    assert re.search(r"gpu09 cannot reach the lead, gpu08: 10.77.0.2 port \d+ refused", error)


def test_hosts_name_the_node_ranks_that_are_missing(hosts):
    lead = start(hosts, "gpu08", "--node-rank", 0, nnodes=4)
    await_listener(hosts, "gpu08", 29400)
    member = start(hosts, "gpu09", "--node-rank", 1, "--join-timeout", 3, nnodes=4)
    for each in (lead, member):
        assert "waiting for node rank 2-3 (here: gpu[08-09])" in errors(each.finish())[0]


@pytest.mark.parametrize(
    ("endpoint", "expected"),
    [("gpu08:29400", "port 29400 does not greet us"), ("nowhere", "its name does not resolve")],
)
def test_join_timeout_bounds_the_search_for_the_lead(hosts, endpoint, expected):
    with occupy(hosts, "gpu08", 29400):
        member = start(hosts, "gpu09", "--rdzv-endpoint", endpoint, "--join-timeout", 2)
        assert expected in errors(member.finish())[0]


def test_join_timeout_bounds_a_name_server_that_never_answers(hosts):
    hosts.filter("gpu09", "udp dport 53 drop")
    flags = ("--rdzv-endpoint", "nowhere", "--join-timeout", 1)
    member = start(hosts, "gpu09", *flags, env={"RES_OPTIONS": "timeout:30 attempts:5"})
    member.process.wait(100)
    assert "after 1 s" in errors(member.finish())[0]


def lead_and_one_of_two_members(hosts, *member_flags):
    lead = start(hosts, "gpu08", nnodes=3)
    await_listener(hosts, "gpu08", 29400)
    member = start(hosts, "gpu09", *member_flags, nnodes=3)

    def has_been_welcomed():  # more than the greeting has come
        detail = hosts.output("gpu09", "ss", "-Htin", "dport", "29400")
        return any(int(count) > 1 for count in re.findall(r"data_segs_in:(\d+)", detail))

    wait_until(has_been_welcomed, "the member's arrival")
    return lead, member


def test_member_that_freezes_is_named(hosts):
    lead, member = lead_and_one_of_two_members(hosts)
    member.process.send_signal(signal.SIGSTOP)
    last = start(hosts, "gpu10", "--join-timeout", 4, nnodes=3)
    for each in (lead, last):
        assert re.search(r"waiting for gpu\S*09\S* to test the networks", errors(each.finish())[0])


def test_lead_that_freezes_does_not_hold_its_members(hosts):
    lead, member = lead_and_one_of_two_members(hosts, "--join-timeout", 10)
    lead.process.send_signal(signal.SIGSTOP)
    assert "the lead stopped answering" in errors(member.finish())[0]


@pytest.mark.parametrize(("victim", "expected"), [(0, "the lead left"), (1, "gpu09 left")])
def test_death_during_the_rendezvous_ends_it(hosts, victim, expected):
    pair = lead_and_one_of_two_members(hosts)
    pair[victim].process.kill()
    assert expected in errors(pair[1 - victim].finish())[0]


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "files", "expected"),
    [
        (["--nnodes", 3], {}, "disagree on --nnodes: gpu08 has 2, gpu09 has 3"),
        (["--node-rank", 0], {}, "node rank 0 was given twice: to gpu08 and to gpu09"),
        (["--backend", "mpi"], {}, "disagree on --backend: gpu08 has none, gpu09 has mpi"),
        (
            [],
            {"torch/__init__.py": "", "torch/version.py": "__version__ = '1.9.1+cu111'"},
            r"disagree on torch: gpu08 has 2\.\S+, gpu09 has 1\.9\.1\.",
        ),
        (
            [],
            {"sitecustomize.py": "import ddplaunch; ddplaunch.__version__ = '99'"},
            r"disagree on ddplaunch: gpu08 has \S+, gpu09 has 99\.",
        ),
        (["--device", "cuda"], {}, "gpu09 has no GPU"),
    ],
    ids=["size", "node-rank", "backend", "torch", "ddplaunch", "own-error"],
)
def test_nodes_that_disagree_are_both_told(hosts, flags, files, expected):
    for name, text in files.items():
        write(f"other/{name}", text)
    lead = start(hosts, "gpu08", "--node-rank", 0)
    await_listener(hosts, "gpu08", 29400)
    member = start(hosts, "gpu09", *flags, env={"PYTHONPATH": "other"})
    for each in (lead, member):
        assert re.search(expected, errors(each.finish())[0])


def test_member_that_comes_after_an_error_hears_it_too(cluster, tmp_path):
    odd = wrapper(
        "[ $SLURM_PROCID = 1 ] && export DDPLAUNCH_BACKEND=mpi\n"
        "until [ $SLURM_PROCID -lt 2 -o -e come ]; do sleep 0.1; done"
    )
    job = cluster.submit("-N3", f"srun {odd} {launch_line()}", ".")
    job.wait_for("disagree")
    (tmp_path / "come").touch()
    assert ["disagree on --backend" in error for error in errors(job.finish())] == [True] * 3


@pytest.mark.parametrize("endpoint", ["localhost", "127.0.0.2", "[::1]:29400"])
def test_endpoint_on_loopback_listens_nowhere_else(hosts, endpoint):
    first = start(hosts, "gpu08", "--rdzv-endpoint", endpoint)
    ((address, _),) = wait_until(lambda: sockets(hosts, "gpu08", "listening"), "the lead")
    assert address in ("127.0.0.1", "127.0.0.2", "[::1]")
    second = start(hosts, "gpu08", "--rdzv-endpoint", endpoint)
    assert told(first.finish(), second.finish())["GLOO_SOCKET_IFNAME"] == ["lo"] * 2


def start_rank(hosts, host, rank, world_size):
    env = {"RANK": rank, "WORLD_SIZE": world_size, "MASTER_ADDR": "gpu08", "MASTER_PORT": 29500}
    return hosts.start(host, "python", WHERE, env=env)


def test_init_on_plain_hosts_tests_the_network(hosts):
    hosts.filter("gpu09", "iifname ib0 drop")
    hosts.write_hosts("gpu08", gpu08="127.0.1.1")
    first, second = start_rank(hosts, "gpu08", 0, 2), start_rank(hosts, "gpu09", 1, 2)
    succeeded(second.finish())
    assert column(ranks_seen(first.finish()), "interface") == ["eth0"] * 2


def test_init_on_plain_hosts_names_both_world_sizes(hosts):
    for each in start_rank(hosts, "gpu08", 0, 2), start_rank(hosts, "gpu09", 1, 3):
        assert "the world size: gpu08 has 2, gpu09 has 3" in errors(each.finish())[0]


def test_ranks_get_the_original_limit_on_open_files(hosts):
    command = ["prlimit", "--nofile=1024:4096", "ddplaunch", "--nnodes", 2, *ENDPOINT]
    command += ["--no-python", "sh", "-c", "ulimit -Sn"]
    started = [hosts.start(host, *command) for host in ("gpu08", "gpu09")]
    assert [succeeded(each.finish()).out for each in started] == ["1024\n"] * 2


@pytest.mark.full
def test_more_nodes_meet_than_the_usual_limit_on_open_files_allows(hosts):
    simulated_meeting_s(hosts, 1024)  # which checks each node's ranks and interface
