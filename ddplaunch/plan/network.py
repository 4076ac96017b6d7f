"""Decide which networks to test, and which of those that passed to use."""

import ipaddress
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from ddplaunch.base.errors import LaunchError
from ddplaunch.detect.interfaces import Interface
from ddplaunch.plan.members import Member

DialFailure = Literal["dropped", "refused", "unreachable", "stranger"]


class Network(NamedTuple):
    """One interface of the lead, and the interface with which each member faces it."""

    lead: Interface
    facing: Mapping[str, Interface]  # by member's token
    problem: str | None = None
    dial_failure: DialFailure | None = None  # set if it took a test to find the problem


class InterfaceSettings(NamedTuple):
    interface: str
    variables: Mapping[str, str]


class NetworkChoice(NamedTuple):
    address: str  # the store's
    settings: Sequence[InterfaceSettings]
    warning: str | None = None


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _is_link_local(address: str) -> bool:
    return ipaddress.ip_address(address).is_link_local


def is_routable(address: str) -> bool:
    return not is_loopback(address) and not _is_link_local(address)


def on_one_machine(members: Sequence[Member]) -> bool:
    return len({member.network_id for member in members}) == 1


def candidates(members: Sequence[Member], default_route: str | None) -> list[Network]:
    """List the lead's networks, best first. Those that fail without a test have a problem set."""
    owners: dict[str, set[str]] = {}
    for member in members:
        for interface in member.interfaces:
            for address in interface.addresses:
                owners.setdefault(address, set()).add(member.network_id)
    networks = [
        _network(interface, members, owners)
        for interface in members[0].interfaces
        if is_routable(interface.address)
    ]
    return sorted(
        networks, key=lambda n: (*_speed_class(n), n.lead.name == default_route), reverse=True
    )


def is_tied(networks: Sequence[Network]) -> bool:
    """Tell whether two usable networks rank equally, so that the default route could matter.

    Finding that route starts programs, so it is looked up only then.
    """
    kinds = [_speed_class(network) for network in networks if not network.problem]
    return len(set(kinds)) < len(kinds)


def _speed_class(network: Network) -> tuple[bool, int]:
    """Return whether all ends of a network are InfiniBand, and the speed of the slowest."""
    ends = network.facing.values() or [network.lead]
    return all(end.infiniband for end in ends), min(end.speed_mbps for end in ends)


def _network(lead: Interface, members: Sequence[Member], owners: dict[str, set[str]]) -> Network:
    facing = {}
    for member in members:
        interface = _facing(member, lead)
        if interface is None or not is_routable(interface.address):
            return Network(lead, {}, f"{member.host} has no route to {lead.address}")
        if len(owners[interface.address]) > 1:
            return Network(lead, {}, f"several nodes have the address {interface.address}")
        facing[member.token] = interface
    return Network(lead, facing)


def _facing(member: Member, lead: Interface) -> Interface | None:
    # Where two cards share a subnet, the kernel's route names the same card for both.
    subnet = ipaddress.ip_interface(f"{lead.address}/{lead.prefix_length}").network
    for interface in member.interfaces:
        if interface.name == lead.name and ipaddress.ip_address(interface.address) in subnet:
            return interface
    source = member.routes.get(lead.address)
    return next((each for each in member.interfaces if source in each.addresses), None)


def describe(networks: Sequence[Network]) -> str:
    return "; ".join(
        f"{network.lead.name} ({network.lead.address}): {network.problem or 'works'}"
        for network in networks
    )


def choose_on_one_machine(members: Sequence[Member]) -> NetworkChoice:
    settings = []
    for member in members:
        wanted = _named_interfaces(member)
        loopback = next(each.name for each in member.interfaces if is_loopback(each.address))
        name = wanted[0] if wanted else loopback
        # NCCL's own choice lets the script reach other hosts too, such as an inference server.
        works = _default_takes(member) <= {each.name for each in member.interfaces}
        settings.append(_settings(member, name, nccl=[name] if wanted or not works else []))
    warning = _check_nccl(members, lambda member: [each.name for each in member.interfaces])
    return NetworkChoice("127.0.0.1", settings, warning)


def choose(
    members: Sequence[Member], networks: Sequence[Network], strict_address: bool
) -> NetworkChoice:
    """Pick among tested networks. With `strict_address`, MASTER_ADDR must be the lead's own."""
    passed = [network for network in networks if not network.problem]
    if not passed:
        found = (
            describe(networks) or f"{members[0].host} has only loopback and link-local addresses"
        )
        raise LaunchError(
            f"no network joins all nodes. {found}. "
            "Repair one, or if a firewall is the cause, give its open ports with --port-range."
        )

    def good(member: Member) -> list[str]:
        return list(dict.fromkeys(network.facing[member.token].name for network in passed))

    allowed = passed
    for member in members:
        if member.interface_choice and (wanted := _named_interfaces(member)):
            allowed = [each for each in allowed if each.facing[member.token].name == wanted[0]]
            if not allowed or not set(wanted) <= set(good(member)):
                raise LaunchError(
                    f"{'='.join(member.interface_choice)} does not join {member.host} to all "
                    f"nodes. {describe(networks)}. Use {' or '.join(good(member))}, or drop it."
                )
    network = allowed[0]
    best = [each for each in passed if _speed_class(each) == _speed_class(passed[0])]
    settings = []
    for member in members:
        name, nccl = network.facing[member.token].name, []
        if not _default_takes(member) <= set(good(member)):
            nccl = list(dict.fromkeys(each.facing[member.token].name for each in best))
        settings.append(_settings(member, name, nccl))
    address = _chosen_address(members, passed, networks, strict_address) or network.lead.address
    return NetworkChoice(address, settings, _check_nccl(members, good))


def _named_interfaces(member: Member) -> list[str]:
    """Return the interfaces that the user named: all in Gloo's variable, else only the first."""
    if not member.interface_choice:
        return []
    source, value = member.interface_choice
    names = value.split(",")
    present = [
        interface.name
        for name in names
        for interface in member.interfaces
        if name == interface.name
        or (source != "GLOO_SOCKET_IFNAME" and name in interface.addresses)
    ]
    if not present or (source == "GLOO_SOCKET_IFNAME" and len(present) < len(names)):
        usable = [each.name for each in member.interfaces if is_routable(each.address)]
        raise LaunchError(
            f"{source}={value} names no interface that is up on {member.host}. Give an exact "
            f"name ({', '.join(usable) or 'lo'}), or drop it and the best one that works is used."
        )
    return present if source == "GLOO_SOCKET_IFNAME" else present[:1]


def _settings(member: Member, name: str, nccl: Sequence[str]) -> InterfaceSettings:
    source = member.interface_choice.source if member.interface_choice else None
    variables = {}
    if source != "GLOO_SOCKET_IFNAME":
        variables["GLOO_SOCKET_IFNAME"] = name
    if _names_nccl_interface(member):
        variables["NCCL_SOCKET_IFNAME"] = f"={name}"
    elif nccl and not member.nccl_choice:
        variables["NCCL_SOCKET_IFNAME"] = "=" + ",".join(nccl)
    return InterfaceSettings(name, variables)


def _names_nccl_interface(member: Member) -> bool:
    """Tell whether an option such as --interface, which overrides NCCL's variable, was given."""
    return bool(member.interface_choice and member.interface_choice.source != "GLOO_SOCKET_IFNAME")


def nccl_takes(setting: str | None, interfaces: Sequence[Interface]) -> list[str]:
    """Return the interfaces that NCCL would use, in its order."""
    if setting is None:
        defaults = ("ib", "^docker,lo,virbr", "docker", "lo", "virbr")
        return next(filter(None, (nccl_takes(each, interfaces) for each in defaults)), [])
    exclude, setting = setting.startswith("^"), setting.removeprefix("^")
    names = tuple(name.partition(":")[0] for name in setting.removeprefix("=").split(",") if name)
    return [
        interface.name
        for interface in interfaces
        if exclude
        != (interface.name in names if setting[:1] == "=" else interface.name.startswith(names))
    ]


def _old_nccl_takes(setting: str | None, member: Member) -> list[str]:
    """Return what NCCL before 2.28.3 would use, even virbr or an interface with no carrier."""
    interfaces = [Interface(name, ()) for name in member.addressed]
    settings = [setting] if setting else ["ib", "^docker,lo", "docker", "lo"]
    return next(filter(None, (nccl_takes(each, interfaces) for each in settings)), [])


def _default_takes(member: Member) -> set[str]:
    """Return the interfaces that any release of NCCL would use by default."""
    return {*nccl_takes(None, member.interfaces), *_old_nccl_takes(None, member)}


def _check_nccl(members: Sequence[Member], good: Callable[[Member], list[str]]) -> str | None:
    """Check the user's NCCL interface. A bad one is an error on GPUs, and else a warning."""
    warning = None
    for member in members:
        if not member.nccl_choice or _names_nccl_interface(member):
            continue
        taken = nccl_takes(member.nccl_choice.value, member.interfaces)
        untested = [each.name for each in member.interfaces if _is_link_local(each.address)]
        certain = not taken or taken[0] not in (*good(member), *untested)
        firsts = taken[:1] + _old_nccl_takes(member.nccl_choice.value, member)[:1]
        # NCCL's ranks meet on the first interface.
        bad = [name for name in firsts if name not in good(member)]
        if certain or bad:
            doubt = "does not" if certain else "may not"
            found = f"{bad[0]}, which {doubt} reach all nodes" if bad else "no interface"
            warning = (
                f"{'='.join(member.nccl_choice)} gives NCCL {found} on {member.host}. "
                f"Set it to ={','.join(good(member))}, or drop it."
            )
            if certain and any(member.gpus):
                raise LaunchError(warning)
    return warning


def _chosen_address(
    members: Sequence[Member], passed: Sequence[Network], networks: Sequence[Network], strict: bool
) -> str | None:
    """Return the lead's address that the user named, as any member resolves it.

    The lead itself may resolve its name to loopback.
    """
    choice = members[0].address_choice
    if choice is None:
        return None
    resolved = {address for member in members for address in member.address_resolved}
    for network in passed:
        for address in network.lead.addresses:
            if address in resolved and is_routable(address):
                return address
    if not strict:  # The nodes did meet there, perhaps through a forwarded port.
        return None
    found = f"resolves to {', '.join(sorted(resolved))}" if resolved else "does not resolve"
    raise LaunchError(
        f"{'='.join(choice)} {found}, and is not an address at which all nodes reach the lead, "
        f"{members[0].host}. {describe(networks)}. "
        f"Use {' or '.join(network.lead.address for network in passed)}, or drop it."
    )
