"""Cheap launches for tests of the rendezvous: no rank imports torch, and each says what it got."""

import re
import socket

from support.cluster import shell
from support.processes import SCRIPTS, succeeded, wait_until

_FIELDS = ["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]
_FIELDS += ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"]
TELL = [
    "--no-python",
    "sh",
    "-c",
    "echo told $(hostname) " + " ".join(f"${{{n}:--}}" for n in _FIELDS),
]
ENDPOINT = ["--rdzv-endpoint", "gpu08:29400"]
SLURM_PORTS = "{ 6817, 6818, 61000-62000 }"
# Filter rules that let Slurm's own traffic through, so that only ours is hit.
SPARE_SLURM = (f"tcp dport {SLURM_PORTS} accept", f"tcp sport {SLURM_PORTS} accept")


def launch_line(*flags):
    return shell("ddplaunch", *flags, *TELL)


def told(*results):
    """What each rank of one successful launch was told, in order. `-` stands for unset."""
    assert {result.status for result in results} == {0}, [r.out + r.err for r in results]
    lines = re.findall(r"(?m)^told (.*)", "".join(result.out for result in results))
    ranks = [dict(zip(["host", *_FIELDS], line.split(), strict=True)) for line in lines]
    ranks.sort(key=lambda rank: int(rank["RANK"]))
    assert ranks
    assert [(int(r["RANK"]), int(r["WORLD_SIZE"])) for r in ranks] == [
        (number, len(ranks)) for number in range(len(ranks))
    ]
    assert len({(rank["MASTER_ADDR"], rank["MASTER_PORT"]) for rank in ranks}) == 1
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


def errors(result):
    """The texts of a failed launch's errors."""
    assert result.status != 0, result.out + result.err
    assert "Traceback" not in result.out + result.err
    found = re.findall(r"(?m)^ddplaunch: error: (.*)", result.err)
    assert found, result.err
    return found


def run_on_hosts(hosts, count, *words, command=()):
    """The same command line on the first `count` hosts."""
    line = ["ddplaunch", *command, "--nnodes", count, *words]
    started = [hosts.start(host, *line) for host in hosts.nodes[:count]]
    return [each.finish() for each in started]


def sockets(network, host, state):
    """The local (address, port) of each of `host`'s TCP sockets in that state."""
    lines = network.output(host, "ss", "-Htn", "state", state).splitlines()
    ends = (line.split()[2].rpartition(":") for line in lines)
    return [(address, int(port)) for address, _, port in ends]


def await_listener(network, host, port):
    wait_until(lambda: port in dict(map(reversed, sockets(network, host, "listening"))), port)


def occupy(network, host, port):
    """Another program's server, which accepts connections and never speaks."""
    with network.inside(host):
        return socket.create_server(("", port), backlog=512)


def simulated_meeting_s(hosts, size):
    """All on the first host, which answers for every made-up address."""
    host, script = hosts.nodes[0], SCRIPTS / "simulated_nodes.py"
    hosts.ip(host, "route replace local 10.80.0.0/15 dev lo")
    hosts.write_hosts(host, n0="10.80.0.1")
    lead = hosts.start(host, "prlimit", "--nofile=1024:", "python", script, "lead", size)
    wait_until(lambda: sockets(hosts, host, "listening"), lambda: lead.err)
    members = succeeded(hosts.run(host, "python", script, "members", size))
    succeeded(lead.finish())
    return float(members.out.splitlines()[-1])
