"""The rules that pick a network, apart from any socket."""

import ipaddress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddplaunch.base.errors import LaunchError
from ddplaunch.detect.interfaces import Interface, Setting
from ddplaunch.plan import network
from ddplaunch.plan.members import Member

pytestmark = pytest.mark.unit

LOOPBACK = Interface("lo", ["127.0.0.1", "::1"], 8)


def card(name, address, speed=0):
    return Interface(name, [address], 64 if ":" in address else 24, speed, name.startswith("ib"))


def members_of(*nodes):
    """Each node is a list of cards. It reaches the addresses in its cards' subnets."""

    def source(cards, target):
        for each in cards:
            subnet = ipaddress.ip_interface(f"{each.address}/{each.prefix_length}").network
            if ipaddress.ip_address(target) in subnet:
                return each.address

    return [
        Member(f"n{n}", f"stack{n}", f"token{n}", len(nodes), ["0"])._replace(
            interfaces=[LOOPBACK, *cards],
            routes={each.address: source(cards, each.address) for each in nodes[0]},
        )
        for n, cards in enumerate(nodes)
    ]


def alike(*cards):
    """Two nodes with the same cards, each given as (name, speed)."""
    return members_of(
        *(
            [card(name, f"10.{k}.0.{n}", speed) for k, (name, speed) in enumerate(cards)]
            for n in (1, 2)
        )
    )


def choose(members, default_route=None, dead=()):
    tested = [
        each._replace(problem=each.problem or ("dropped" if each.lead.name in dead else None))
        for each in network.candidates(members, default_route)
    ]
    return network.choose(members, tested, strict_address=True)


@pytest.mark.parametrize(
    ("cards", "default_route", "dead", "gloo", "nccl"),
    [
        ([("eth0", 400_000), ("ib0", 100_000)], "eth0", [], "ib0", None),
        ([("eth0", 1000), ("eth1", 25_000)], "eth0", [], "eth1", None),
        ([("eth0", 1000), ("eth1", 1000)], "eth1", [], "eth1", None),
        ([("eth0", 1000), ("eth1", 1000)], None, [], "eth0", None),
        ([("eth0", 1000), ("ib0", 0)], None, ["eth0"], "ib0", None),
        ([("eth0", 1000), ("ib0", 0), ("ib1", 0), ("ib2", 0)], None, ["ib0"], "ib1", "=ib1,ib2"),
        ([("eth0", 1000), ("eth1", 25_000), ("ib0", 0)], None, ["ib0"], "eth1", "=eth1"),
    ],
)
def test_infiniband_then_speed_then_the_default_route(cards, default_route, dead, gloo, nccl):
    for setting in choose(alike(*cards), default_route, dead).settings:
        assert setting.variables["GLOO_SOCKET_IFNAME"] == gloo
        assert setting.variables.get("NCCL_SOCKET_IFNAME") == nccl


def test_network_is_as_fast_as_its_slowest_node():
    members = members_of(
        [card("a", "10.0.0.1", 100_000), card("b", "10.1.0.1", 25_000)],
        [card("a", "10.0.0.2", 1000), card("b", "10.1.0.2", 25_000)],
    )
    assert choose(members).address == "10.1.0.1"


def test_two_cards_in_one_subnet_are_two_networks():
    members = members_of(
        *([card("ib0", f"10.0.0.{n}"), card("ib1", f"10.0.0.1{n}")] for n in (1, 2))
    )
    assert [each.interface for each in choose(members, dead=["ib0"]).settings] == ["ib1", "ib1"]


def test_lead_with_no_usable_address_is_told_so():
    with pytest.raises(LaunchError, match="n0 has only loopback and link-local addresses"):
        choose(members_of([card("eth0", "169.254.0.1")], [card("eth0", "169.254.0.2")]))


@pytest.mark.parametrize(
    ("setting", "taken"),
    [
        (None, ["ib0"]),
        ("eth1", ["eth1", "eth10"]),
        ("=eth1", ["eth1"]),
        ("=eth", []),
        ("ib,eth10", ["eth10", "ib0"]),
        ("^lo,docker,eth", ["ib0"]),
        ("^=lo,eth1", ["docker0", "eth10", "ib0"]),
    ],
)
def test_nccls_reading_of_its_variable(setting, taken):
    cards = [card(name, "10.0.0.1") for name in ("lo", "docker0", "eth1", "eth10", "ib0")]
    assert network.nccl_takes(setting, cards) == taken


def test_local_addr_picks_the_card_that_has_it():
    lead, other = alike(("eth0", 0), ("ib0", 0))
    other = other._replace(interface_choice=Setting("--local-addr", "10.0.0.2"))
    assert [each.interface for each in choose([lead, other]).settings] == ["eth0", "eth0"]


def test_every_name_in_gloos_variable_must_work():
    choice = Setting("GLOO_SOCKET_IFNAME", "eth0,ib0")
    members = [each._replace(interface_choice=choice) for each in alike(("eth0", 0), ("ib0", 0))]
    assert "GLOO_SOCKET_IFNAME" not in choose(members).settings[0].variables
    with pytest.raises(LaunchError, match=r"Use eth0, or drop it\.$"):
        choose(members, dead=["ib0"])


GOOD = ["10.0.0.{}", "10.1.0.{}", "fd00::{}"]
BAD = ["172.17.0.1", "169.254.0.{}", "fe80::{}", "127.0.1.{}"]
NAMES = ["eth0", "eth1", "ib0", "ibs1", "docker0", "veth9", "bond0"]


@st.composite
def clusters(draw):
    """Nodes that name the same networks differently, and one of which may lack some."""
    patterns = draw(st.lists(st.sampled_from(GOOD + BAD), min_size=2, unique=True))
    nodes = []
    for n in range(1, draw(st.integers(2, 4)) + 1):
        names, speeds = draw(st.permutations(NAMES)), st.sampled_from([0, 1000, 25_000])
        nodes.append({p: card(names[k], p.format(n), draw(speeds)) for k, p in enumerate(patterns)})
    lacking = draw(st.sets(st.sampled_from(GOOD), max_size=1))
    nodes[-1] = {pattern: each for pattern, each in nodes[-1].items() if pattern not in lacking}
    dead = draw(st.sets(st.sampled_from(GOOD), max_size=1))
    return nodes, set(GOOD) & set(nodes[-1]) - dead, dead


@given(clusters())
def test_all_nodes_get_one_best_network_that_works_or_there_is_none(cluster):
    nodes, working, dead = cluster
    members = members_of(*(list(node.values()) for node in nodes))
    dead_names = [each.name for pattern, each in nodes[0].items() if pattern in dead]
    if not working:
        with pytest.raises(LaunchError, match="no network joins all nodes"):
            choose(members, dead=dead_names)
        return
    choice = choose(members, dead=dead_names)
    (chosen,) = (pattern for pattern in working if pattern.format(1) == choice.address)

    def merit(pattern):
        cards = [node[pattern] for node in nodes]
        return all(each.infiniband for each in cards), min(each.speed_mbps for each in cards)

    assert merit(chosen) == max(map(merit, working))
    for node, member, setting in zip(nodes, members, choice.settings, strict=True):
        assert setting.variables["GLOO_SOCKET_IFNAME"] == node[chosen].name
        taken = network.nccl_takes(setting.variables.get("NCCL_SOCKET_IFNAME"), member.interfaces)
        assert taken
        assert set(taken) <= {node[pattern].name for pattern in working}
