"""Hosts made of network and UTS namespaces, with no route out.

Every node has eth0 (10.77.0.N, the default route, what names resolve to), ib0 (10.78.0.N),
and two decoys: docker0 (172.17.0.1 on every node) and veth9 (link-local only).
"""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
from pathlib import Path

from support.processes import Running


def _ip(namespace, commands):
    subprocess.run(["ip", "-n", namespace, "-batch", "-"], input=commands, text=True, check=True)


def _enter(namespace_file):
    assert ctypes.CDLL(None).setns(namespace_file.fileno(), 0) == 0


class Network:
    """A host called `head`, which holds the switches, and the given nodes."""

    def __init__(self, name, nodes):
        self.name, self.nodes = name, list(nodes)
        self.number = {host: n for n, host in enumerate(["head", *nodes], start=1)}

    def namespace(self, host):
        return f"{self.name}-{host}"

    def up(self):
        for host in self.number:
            subprocess.run(["ip", "netns", "add", self.namespace(host)], check=True)
            self._etc(host).mkdir(parents=True)
            (self._etc(host) / "resolv.conf").write_text("nameserver 127.0.0.1\n")
            self.write_hosts(host)
        self.ip(
            "head",
            "link set lo up",
            "link add sw-eth0 up type bridge",
            "link add sw-ib0 up type bridge",
            "addr add 10.77.0.1/24 dev sw-eth0",
        )
        for node in self.nodes:
            self._wire(node)

    def _wire(self, node):
        for device in ("eth0", "ib0"):
            self.ip(
                "head",
                f"link add {node}-{device} up master sw-{device} type veth"
                f" peer name {device} netns {self.namespace(node)}",
            )
        self.ip(
            node,
            "link set lo up",
            "link add docker0 up type bridge",
            "addr add 172.17.0.1/16 dev docker0",
            "link add veth9 up master docker0 type veth peer name veth8",
            "link set veth8 up",
            f"addr add 10.77.0.{self.number[node]}/24 dev eth0",
            f"addr add 10.78.0.{self.number[node]}/24 dev ib0",
            "link set eth0 up",
            "link set ib0 up",
            "route add default via 10.77.0.1",
        )

    def down(self):
        for host in self.number:
            self._kill_processes(host)
            subprocess.run(["ip", "netns", "delete", self.namespace(host)], capture_output=True)
            shutil.rmtree(self._etc(host), ignore_errors=True)

    def _kill_processes(self, host):
        listing = subprocess.run(["ip", "netns", "pids", self.namespace(host)], capture_output=True)
        for pid in listing.stdout.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)

    def cut(self, *nodes, state="down"):
        """At the switches. Their processes run on."""
        self.ip(
            "head", *(f"link set {n}-{card} {state}" for n in nodes for card in ("eth0", "ib0"))
        )

    def heal(self, *nodes):
        self.cut(*nodes, state="up")

    def crash(self, *nodes):
        self.cut(*nodes)
        for node in nodes:
            self._kill_processes(node)

    def _etc(self, host):
        return Path("/etc/netns", self.namespace(host))

    def write_hosts(self, host, **changed):
        """Write `host`'s hosts file. `gpu08="127.0.1.1"` changes an entry, and None drops it."""
        addresses = {name: f"10.77.0.{n}" for name, n in self.number.items()} | changed
        lines = [f"{address} {name}\n" for name, address in addresses.items() if address]
        (self._etc(host) / "hosts").write_text("127.0.0.1 localhost\n" + "".join(lines))

    def ip(self, host, *commands):
        _ip(self.namespace(host), "\n".join(commands))

    def filter(self, host, *rules):
        """Replace the nftables rules for packets that enter `host`."""
        chain = "; ".join(["type filter hook input priority 0", *rules])
        ruleset = f"flush ruleset\ntable inet test {{\nchain in {{ {chain}; }}\n}}\n"
        command = ["ip", "netns", "exec", self.namespace(host), "nft", "-f", "-"]
        subprocess.run(command, input=ruleset, text=True, check=True)

    def on(self, host, *command):
        """`command`, wrapped so that it runs on `host`."""
        rename = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', host]
        return ["ip", "netns", "exec", self.namespace(host), *rename, *map(str, command)]

    def output(self, host, *command):
        return subprocess.run(
            self.on(host, *command), stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    @contextlib.contextmanager
    def inside(self, host):
        """Sockets made in this block belong to `host`."""
        with (
            open("/proc/thread-self/ns/net") as home,
            open(f"/run/netns/{self.namespace(host)}") as there,
        ):
            _enter(there)
            try:
                yield
            finally:
                _enter(home)

    def rename(self, host, old, new):
        """As on a real machine, the device loses its routes."""
        self.ip(host, f"link set {old} down", f"link set {old} name {new}", f"link set {new} up")

    def start(self, host, *command, **how):
        return Running(self.on(host, *command), **how)

    def run(self, host, *command, **how):
        return self.start(host, *command, **how).finish()
