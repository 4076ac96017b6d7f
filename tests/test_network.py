"""The network that a launch ends up on, when some are broken, odd, or chosen by the user."""

import re
import shutil

import pytest
from support.cluster import shell
from support.meetings import (
    ENDPOINT,
    SPARE_SLURM,
    TELL,
    errors,
    launch_line,
    run_on_hosts,
    sockets,
    told,
)
from support.processes import wait_until, write
from support.ranks import WHERE, column, ranks_seen

pytestmark = pytest.mark.local

TWO = "-N2 -w gpu08,gpu09"
THREE = "-N3 -w gpu[08-10]"
NO_SRUN_ADDRESS, NO_SCONTROL = "env -u SLURM_LAUNCH_NODE_IPADDR", "env SLURM_CONF=/dev/null"


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))


def run_job(cluster, options, body, **env):
    return cluster.submit(options, body, ".", env).finish()


def block(cluster, *rules):
    for node in cluster.nodes:
        cluster.filter(node, *SPARE_SLURM, *rules)


def without_shared_folder(command):
    own_home = 'mkdir $SLURMD_NODENAME; cd $SLURMD_NODENAME; HOME=$PWD exec "$@"'
    return f"DDPLAUNCH_SECRET=ours srun sh -c '{own_home}' - {command}"


def test_healthy_cluster_uses_infiniband_and_leaves_nccl_alone(cluster):
    result = run_job(cluster, "-N4", launch_line())
    ranks = told(result)
    assert ranks["GLOO_SOCKET_IFNAME"] == ["ib0"] * 4
    assert ranks["NCCL_SOCKET_IFNAME"] == ["-"] * 4
    assert ranks["MASTER_ADDR"][0] == "10.78.0.2"
    assert "failed" not in result.out


@pytest.mark.full
@pytest.mark.parametrize(
    ("command", "dead", "left", "nccl"),
    [
        ("ddplaunch", "ib0", "eth0", "=eth0"),
        ("ddplaunch", "eth0", "ib0", None),
        ("srun python", "eth0", "ib0", None),
    ],
)
def test_unmodified_job_finishes_on_the_other_network(cluster, tmp_path, command, dead, left, nccl):
    block(cluster, f"iifname {dead} meta l4proto tcp drop")
    for node in cluster.nodes:  # as on Debian; left to itself, Gloo would advertise this
        cluster.write_hosts(node, **{node: "127.0.1.1"})
    result = run_job(cluster, TWO, f"{command} {WHERE}")
    ranks = ranks_seen(result)
    assert column(ranks, "GLOO_SOCKET_IFNAME") == [left] * 2
    assert column(ranks, "NCCL_SOCKET_IFNAME") == [nccl] * 2
    assert re.search(rf"{dead} failed its test \(from gpu0.*dropped", result.out)
    assert not list(tmp_path.glob(".ddplaunch-*"))


def test_fault_between_two_members_is_found_though_both_reach_the_lead(cluster):
    cluster.filter("gpu10", "ip saddr 10.78.0.3 reject with tcp reset")
    result = run_job(cluster, "-N4", launch_line())
    assert told(result)["GLOO_SOCKET_IFNAME"] == ["eth0"] * 4
    assert re.search(r"from gpu(09|10), gpu(09|10) at 10.78.0.[34] port \d+ ", result.out)


@pytest.mark.parametrize(
    ("address", "hide"),
    [
        ("127.0.1.1", NO_SRUN_ADDRESS),
        (None, NO_SCONTROL),
        ("172.17.0.1", NO_SCONTROL),
        ("10.77.0.99", NO_SRUN_ADDRESS),
    ],
)
def test_lead_is_found_whatever_its_name_resolves_to(cluster, address, hide):
    """With no note to read, and only one of Slurm's two addresses for it."""
    for node in cluster.nodes:
        cluster.write_hosts(node, gpu08=address)
    body = without_shared_folder(f"{hide} {launch_line('--join-timeout', 60)}")
    ranks = told(run_job(cluster, TWO, body))
    assert ranks["MASTER_ADDR"][0] == "10.78.0.2"


def test_master_addr_leads_the_way_where_nothing_else_does(cluster):
    block(cluster, "iifname eth0 meta l4proto tcp drop")
    body = without_shared_folder(launch_line("--join-timeout", 60))
    assert told(run_job(cluster, TWO, body, MASTER_ADDR="10.78.0.2"))["host"] == ["gpu08", "gpu09"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("verdict", "seen", "unseen"),
    [("drop", "dropped", "refused"), ("reject with tcp reset", "refused", "dropped")],
)
def test_firewall_on_every_network_ends_all_nodes_and_is_described(cluster, verdict, seen, unseen):
    block(cluster, f'iifname != "lo" tcp flags syn / syn,ack {verdict}')
    found = errors(run_job(cluster, "-N4", f"srun {launch_line()}"))
    assert len(found) == 4
    for error in found:
        assert re.search(rf"10.77.0.2 port \d+ {seen}.*10.78.0.2 port \d+ {seen}", error)
        assert unseen not in error
        assert error.endswith("--port-range.")


def test_port_range_gets_a_job_through_a_firewall(cluster):
    block(cluster, "tcp dport 20000-20009 accept", "tcp flags syn / syn,ack drop")
    ranks = told(run_job(cluster, THREE, launch_line("--port-range", "20000-20009")))
    assert 20000 <= int(ranks["MASTER_PORT"][0]) <= 20009
    assert ranks["GLOO_SOCKET_IFNAME"] == ["ib0"] * 3


def test_opening_only_the_meeting_port_is_an_error_that_lists_each_network(hosts):
    hosts.filter("gpu09", "tcp flags syn / syn,ack reject with tcp reset")
    for result in run_on_hosts(hosts, 2, *ENDPOINT, *TELL):
        (error,) = errors(result)
        assert re.match(r"no network joins all nodes\. ib0 .*refused.*; eth0 .*refused", error)
        assert "docker0 (172.17.0.1): several nodes have the address" in error


@pytest.mark.parametrize(
    ("flags", "env", "gloo", "nccl", "address"),
    [
        (["--interface", "bond0,eth0"], {"NCCL_SOCKET_IFNAME": "ib"}, "eth0", "=eth0", "10.77.0.2"),
        ([], {"GLOO_SOCKET_IFNAME": "eth0"}, "eth0", "-", "10.77.0.2"),
        ([], {"NCCL_SOCKET_IFNAME": "eth"}, "ib0", "eth", "10.78.0.2"),
        ([], {"MASTER_ADDR": "gpu08", "MASTER_PORT": 29500}, "ib0", "-", "10.77.0.2"),
    ],
)
def test_users_choice_wins(cluster, flags, env, gloo, nccl, address):
    ranks = told(run_job(cluster, TWO, launch_line(*flags), **env))
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "MASTER_ADDR")
    assert [ranks[name] for name in names] == [[gloo] * 2, [nccl] * 2, [address] * 2]


@pytest.mark.full
@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"DDPLAUNCH_INTERFACE": "ib0"}, r"DDPLAUNCH_INTERFACE=ib0 does not join.*Use eth0, or"),
        ({"GLOO_SOCKET_IFNAME": "eth"}, r"GLOO_SOCKET_IFNAME=eth names no interface.*eth0"),
        ({"NCCL_SOCKET_IFNAME": "^eth,lo"}, r"gives NCCL (ib0|docker0), .*Set it to =eth0, or"),
        ({"MASTER_ADDR": "localhost"}, r"MASTER_ADDR=localhost resolves to 127.*Use 10.77.0.2, or"),
        ({"MASTER_ADDR": "gpu09"}, r"MASTER_ADDR=gpu09 resolves to 10.77.0.3.*Use 10.77.0.2, or"),
    ],
)
def test_choice_that_cannot_work_lists_what_would(cluster, env, expected):
    block(cluster, "iifname ib0 tcp flags syn / syn,ack reject with tcp reset")
    (error,) = errors(run_job(cluster, f"{TWO} --gres=gpu:1", launch_line(), **env))
    assert re.search(expected, error)


@pytest.mark.full
def test_nccl_conf_is_obeyed_and_checked(cluster):
    block(cluster, "iifname ib0 tcp flags syn / syn,ack reject with tcp reset")
    write(".nccl.conf", "NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME=eth\n")
    on_gpus = f"{TWO} --gres=gpu:1"
    assert told(run_job(cluster, on_gpus, launch_line()))["NCCL_SOCKET_IFNAME"] == ["-"] * 2
    conf = write("site.conf", "NCCL_SOCKET_IFNAME=ib\n")
    complaint = f"{conf}: NCCL_SOCKET_IFNAME=ib gives NCCL ib0, which does not reach all nodes"
    assert complaint in errors(run_job(cluster, on_gpus, launch_line(), NCCL_CONF_FILE=conf))[0]
    on_cpus = run_job(cluster, TWO, launch_line(), NCCL_CONF_FILE=conf)
    assert told(on_cpus)
    assert f"warning: {complaint}" in on_cpus.out


def test_init_checks_the_users_choice_too(cluster):
    result = run_job(cluster, TWO, f"srun python {WHERE}", GLOO_SOCKET_IFNAME="docker0")
    assert ["Use ib0 or eth0, or drop it." in error for error in errors(result)] == [True] * 2


def test_each_node_is_told_its_own_name_for_the_network(hosts):
    hosts.rename("gpu08", "ib0", "ibp5s0")
    hosts.rename("gpu09", "ib0", "ibs1")
    hosts.rename("gpu09", "eth0", "ib0")  # the name alone must not decide
    for host in ("gpu08", "gpu09"):
        hosts.filter(
            host,
            "tcp dport 29400 accept",
            "tcp sport 29400 accept",
            "ip daddr 10.77.0.0/24 tcp flags syn / syn,ack reject with tcp reset",
        )
    ranks = ranks_seen(run_on_hosts(hosts, 2, *ENDPOINT, WHERE)[0])
    assert column(ranks, "GLOO_SOCKET_IFNAME") == ["ibp5s0", "ibs1"]
    assert column(ranks, "NCCL_SOCKET_IFNAME") == [None, "=ibs1"]


def test_node_whose_card_is_down_moves_all_to_the_other_network(hosts):
    hosts.ip("gpu10", "link set ib0 down")
    ranks = told(*run_on_hosts(hosts, 3, *ENDPOINT, *TELL))
    assert ranks["GLOO_SOCKET_IFNAME"] == ["eth0"] * 3
    assert ranks["NCCL_SOCKET_IFNAME"][:2] == ["=eth0"] * 2


def two_equal_networks(hosts):
    """eth1 comes later, but has the default route."""
    for host in ("gpu08", "gpu09"):
        hosts.rename(host, "ib0", "eth1")
        hosts.ip(host, "route replace default via 10.78.0.1", "addr add 169.254.0.7/16 dev veth8")


def test_default_route_breaks_a_tie_and_nccl_is_kept_off_link_local_devices(hosts):
    two_equal_networks(hosts)
    ranks = told(*run_on_hosts(hosts, 2, *ENDPOINT, *TELL))
    assert ranks["GLOO_SOCKET_IFNAME"] == ["eth1"] * 2
    assert ranks["NCCL_SOCKET_IFNAME"] == ["=eth1,eth0"] * 2


def test_machine_with_no_ip_command_still_launches(hosts):
    two_equal_networks(hosts)
    tools = filter(None, map(shutil.which, ("ip", "ifconfig", "route")))
    hide = "".join(f"mount --bind /dev/null {tool} && " for tool in tools)
    command = ["unshare", "--mount", "sh", "-c", hide + launch_line("--nnodes", 2, *ENDPOINT)]
    results = [each.finish() for each in [hosts.start(h, *command) for h in ("gpu08", "gpu09")]]
    assert told(*results)["GLOO_SOCKET_IFNAME"] == ["eth0"] * 2
    assert [len(result.err.splitlines()) for result in results] == [1, 0]


def test_ipv6_only_hosts(hosts):
    for host in ("gpu08", "gpu09"):
        number = hosts.number[host]
        for device, prefix in (("eth0", "fd77"), ("ib0", "fd78")):
            hosts.ip(host, f"addr del 10.{prefix[2:]}.0.{number}/24 dev {device}")
            hosts.ip(host, f"addr add {prefix}::{number}/64 dev {device} nodad")
        hosts.write_hosts(host, gpu08="fd77::2", gpu09="fd77::3")
    ranks = ranks_seen(run_on_hosts(hosts, 2, *ENDPOINT, WHERE)[0])
    assert column(ranks, "master_addr") == ["fd78::2"] * 2
    assert told(*run_on_hosts(hosts, 2, "--rdzv-endpoint", "[fd77::2]:29400", *TELL))


def test_hosts_in_different_subnets_meet_through_a_router(hosts):
    hosts.output("head", "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
    hosts.ip("head", "link set gpu09-eth0 nomaster", "addr add 10.90.0.1/24 dev gpu09-eth0")
    hosts.ip("gpu09", "link del ib0", "addr flush dev eth0")
    hosts.rename("gpu09", "eth0", "ens5")
    hosts.ip("gpu09", "addr add 10.90.0.3/24 dev ens5", "route add default via 10.90.0.1")
    ranks = ranks_seen(run_on_hosts(hosts, 2, *ENDPOINT, WHERE)[0])
    assert column(ranks, "GLOO_SOCKET_IFNAME") == ["eth0", "ens5"]


def test_blocked_endpoint_is_an_error_and_the_lead_lists_its_other_addresses(hosts):
    hosts.filter("gpu08", "iifname eth0 meta l4proto tcp reject with tcp reset")
    lead, member = run_on_hosts(hosts, 2, *ENDPOINT, "--join-timeout", 3, *TELL)
    assert re.search(r"waiting for 1 more.*10.77.0.2, 10.78.0.2", errors(lead)[0])
    assert "10.77.0.2 port 29400 refused" in errors(member)[0]
    ranks = told(*run_on_hosts(hosts, 2, "--rdzv-endpoint", "10.78.0.2", *TELL))
    assert ranks["GLOO_SOCKET_IFNAME"] == ["ib0"] * 2


@pytest.mark.full
@pytest.mark.parametrize("command", ["ddplaunch", "srun python"])
def test_one_node_job_listens_on_loopback_only(cluster, tmp_path, command):
    script = write(
        "hold.py",
        """
        import os, time, ddplaunch
        ddplaunch.init()
        print("holding", flush=True)
        while not os.path.exists("go"):
            time.sleep(0.05)
        """,
    )
    # The second task comes late, so that the rendezvous's own port is seen too.
    late = 'sh -c \'until [ $SLURM_PROCID = 0 -o -e come ]; do sleep 0.05; done; exec "$0" "$@"\' '
    line = shell(*command.split(), script).replace("srun ", f"srun {late}")
    job = cluster.submit("-N1 -n2 -w gpu08", line, ".")

    def ours():
        listening = sockets(cluster, "gpu08", "listening")
        return [address for address, port in listening if port != 6818 and port < 61000]

    assert set(wait_until(ours, "a listener")) == {"127.0.0.1"}
    (tmp_path / "come").touch()
    job.wait_for("holding", 2)
    assert set(ours()) == {"127.0.0.1"}
    (tmp_path / "go").touch()
    assert job.finish().status == 0
