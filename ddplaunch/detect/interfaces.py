"""Read this machine's interfaces, routes and NCCL settings.

psutil and ifcfg are imported where they are used, since each rank loads this module.
"""

import ipaddress
import logging
import os
import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ddplaunch.base.debug import debug, ignoring
from ddplaunch.base.wire import record


@record
class Interface(NamedTuple):
    """One network interface of a node."""

    name: str
    addresses: Sequence[str]
    prefix_length: int = 32  # of the first address
    speed_mbps: int = 0
    infiniband: bool = False
    mtu: int = 0
    running: bool = True  # whether it has a carrier

    @property
    def address(self) -> str:
        """Return the first address, which Gloo and NCCL both take for an interface's name."""
        return self.addresses[0]


@record
class Setting(NamedTuple):
    """A value, and the flag, variable or file that set it."""

    source: str
    value: str


def read_interfaces() -> list[Interface]:
    """List the interfaces that have an address."""
    import psutil

    links = _read_links()
    interfaces = []
    for name, entries in psutil.net_if_addrs().items():
        entries = [e for e in entries if e.family in (socket.AF_INET, socket.AF_INET6)]
        if entries and (link := links.get(name.partition(":")[0])):
            addresses = [entry.address.partition("%")[0] for entry in entries]
            prefix = int(ipaddress.ip_address(entries[0].netmask or "0.0.0.0")).bit_count()
            interface = Interface(
                name=name,
                addresses=addresses,
                prefix_length=prefix,
                speed_mbps=link.speed_mbps,
                infiniband=_is_infiniband(name),
                mtu=link.mtu,
                running=link.running,
            )
            interfaces.append(interface)
    # NCCL looks in the order of getifaddrs: IPv4 first, then by index.
    order = {name: index for index, name in socket.if_nameindex()}
    return sorted(interfaces, key=lambda each: (":" in each.address, order.get(each.name, 0)))


class _Link(NamedTuple):
    running: bool
    speed_mbps: int
    mtu: int


def _read_links() -> dict[str, _Link]:
    import psutil

    try:
        return {n: _Link(s.isup, s.speed, s.mtu) for n, s in psutil.net_if_stats().items()}
    except OSError as error:  # One driver's odd answer to ethtool makes psutil give up on all.
        debug(f"psutil cannot read the interfaces, so they are read from /sys: {error}")
        return {
            name: _Link(_sysfs(name, "carrier") == 1, _sysfs(name, "speed"), _sysfs(name, "mtu"))
            for _, name in socket.if_nameindex()
        }


def _sysfs(name: str, value: str) -> int:
    with ignoring(OSError, ValueError):
        return max(0, int(Path("/sys/class/net", name, value).read_text()))
    return 0


def _is_infiniband(name: str) -> bool:
    return name.startswith("ib") or os.path.exists(f"/sys/class/net/{name}/pkey")


def network_id() -> str:
    """Return an id that is equal for two processes exactly when loopback joins them."""
    with ignoring(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot_id}/{os.stat('/proc/self/ns/net').st_ino}"
    return socket.gethostname()


def default_route_interface() -> str | None:
    # This is only a hint, so ifcfg must stay quiet about a missing `ip` or an odd route.
    logging.getLogger("ifcfg").setLevel(logging.CRITICAL)
    with ignoring(Exception):
        import ifcfg

        return str(ifcfg.default_interface()["device"])
    return None


def source_address(target: str) -> str | None:
    """Return the address from which the kernel would reach `target`. No packet is sent."""
    family = socket.AF_INET6 if ":" in target else socket.AF_INET
    with ignoring(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((target, 9))
        return str(probe.getsockname()[0])
    return None


def resolve(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        debug(f"cannot resolve {host}: {error}")
        return []
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


def nccl_interface_setting(env: Mapping[str, str]) -> Setting | None:
    """Find NCCL_SOCKET_IFNAME as NCCL does: in the environment, the user's file, the site's."""
    if env.get("NCCL_SOCKET_IFNAME"):
        return Setting("NCCL_SOCKET_IFNAME", env["NCCL_SOCKET_IFNAME"])
    for path in (env.get("NCCL_CONF_FILE") or f"{env.get('HOME')}/.nccl.conf", "/etc/nccl.conf"):
        with ignoring(OSError):
            text = Path(path).read_text(errors="replace")
            if match := re.search(r"^NCCL_SOCKET_IFNAME=(\S+)", text, re.MULTILINE):
                return Setting(f"{path}: NCCL_SOCKET_IFNAME", match[1])
    return None
