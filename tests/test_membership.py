"""Spares, losses and newcomers in seeded orders, around the lead's real state machine."""

import heapq
import itertools
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddplaunch.base.options import Recovery
from ddplaunch.base.ranges import expand_hosts, hosts_in_order
from ddplaunch.comms import protocol
from ddplaunch.comms.protocol import RankExit
from ddplaunch.lead import events
from ddplaunch.lead.changes import suspect
from ddplaunch.lead.membership import Membership
from ddplaunch.lead.run import Run
from ddplaunch.plan.assign import Site
from ddplaunch.plan.members import Member
from ddplaunch.plan.network import InterfaceSettings
from ddplaunch.report.result import Failure
from ddplaunch.schedulers.node_count import NodeCount
from ddplaunch.schedulers.slurm.lost_nodes import parse_nodes, why_needed

pytestmark = pytest.mark.unit

HOSTS = [f"n{number}" for number in range(8)]
SITE = Site("run", "launch", "", 0, dict.fromkeys(HOSTS, InterfaceSettings("lo", {})))
WORK_S = 20


class Nodes:
    """Agents whose ranks return after WORK_S, unless they are stopped, crash or are lost."""

    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        size, sizes = dice.randint(2, 6), dice.choice([[2], [2], [1, 2]])
        everyone = [Member(host, host, host, size, [None] * dice.choice(sizes)) for host in HOSTS]
        most = dice.randint(1, size)
        self.count = NodeCount(dice.choice([most, dice.randint(1, most)]), most)
        recovery = Recovery(max_restarts=dice.randint(0, 2), node_timeout=5, outlives_nodes=True)
        self.membership = Membership(everyone[:size], self.count)
        self.run = Run(self.membership, SITE, recovery, 0, 0)
        self.now, self.agenda, self.order = 0, [], itertools.count()
        self.running, self.runs_until, self.starts, self.returned = {}, {}, {}, Counter()
        self.crashes = dice.choice([None, None, *HOSTS])
        for host in HOSTS[1:size]:
            if dice.random() < 0.4:
                self.after(dice.choice([3, 3.5, dice.uniform(0, 40)]), self.lose, host)
        for member in everyone[size : size + dice.randint(0, 2)]:
            self.after(at := dice.uniform(0, 30), self.run_on, protocol.Admitted(member, SITE))
            self.after(at + 3, self.run_on, protocol.Loaded(), member.host)

    def after(self, delay_s, action, *arguments):
        heapq.heappush(self.agenda, (self.now + delay_s, next(self.order), action, arguments))

    def run_on(self, event, node=""):
        self.run.handle(event, self.now, node)

    def lose(self, host):
        fence_s = self.dice.choice([0.4, 1.5, 6])
        self.runs_until[host] = self.now + fence_s if self.running.pop(host, None) else 0
        self.run_on(protocol.Lost(self.dice.random() < 0.7, fence_s), host)

    def end(self, host, start, kind):
        if self.running.get(host) is start:
            del self.running[host]
            self.returned[start.attempt] += kind == "returned"
            for rank in start.assignment.layout.ranks:
                exit = RankExit(rank, kind, 139 * (kind == "signal"))
                self.run_on(protocol.RankEnded(start.attempt, exit), host)
            self.run_on(protocol.Done(start.attempt), host)

    def obey(self, host, order):
        if isinstance(order, protocol.Start):
            assert host not in self.runs_until
            assert self.now >= max(self.runs_until.values(), default=0)
            assert {each.attempt for each in self.running.values()} <= {order.attempt}
            self.running[host] = order
            self.starts.setdefault(order.attempt, {})[host] = order.assignment
            fate = (1, "signal") if host == self.crashes else (WORK_S, "returned")
            self.after(fate[0], self.end, host, order, fate[1])
        elif isinstance(order, protocol.Stop) and host in self.running:
            self.after(self.dice.choice([0, 2]), self.end, host, self.running[host], "stopped")
        elif isinstance(order, protocol.DropStore):
            self.after(self.dice.random(), self.run_on, protocol.StoreDropped(order.attempt), host)

    def play(self):
        while not self.run.result:
            for effect in self.run.take_effects():
                if isinstance(effect, events.Send):
                    self.obey(*effect)
                elif isinstance(effect, events.CheckContact):
                    self.after(1, self.run_on, events.Contact(self.dice.choice([True, None])))
            if self.agenda and self.agenda[0][0] < self.run.deadline:
                self.now, _, action, arguments = heapq.heappop(self.agenda)
                action(*arguments)
            else:
                self.now = max(self.now, self.run.deadline)
                assert self.now < 1e4, "the run does not end"
                self.run_on(events.Tick())
        return self.run.result


def check(seed):
    nodes = Nodes(seed)
    result, (least, most) = nodes.play(), nodes.count
    for parts in nodes.starts.values():
        layouts = sorted((part.layout for part in parts.values()), key=lambda each: each.node_rank)
        assert "n0" in parts
        assert least <= len(parts) == layouts[0].num_nodes <= most
        assert [rank for each in layouts for rank in each.ranks] == [*range(layouts[0].world_size)]
        for host, part in parts.items():
            assert expand_hosts(part.hosts)[part.layout.node_rank] == host
    if least == most:  # whoever stays keeps its numbers
        places = {(h, *p.layout.ranks) for parts in nodes.starts.values() for h, p in parts.items()}
        assert len(places) == len({place[0] for place in places})
    last = len(result.attempts) - 1
    assert result.status or nodes.returned[last] == len(nodes.starts[last])
    kinds = [attempt.failure.kind for attempt in result.attempts[:-1]]
    swaps = sum("blamed twice" in event.text for event in result.events)
    assert result.restarts == kinds.count("signal") - swaps
    if result.failure and result.failure.kind == "lost node" and least < most:
        assert len(nodes.membership.members) - len(nodes.runs_until) - swaps < least
    return [word for word in WORDS if any(word in event.text for event in result.events)]


WORDS = ["takes over", "take over", "going on", "has joined", "blamed twice", "while it waited"]


def test_no_rank_runs_twice_and_the_numbers_always_agree():
    seen = Counter()
    for seed in range(1000):
        try:
            seen.update(check(seed))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
    assert all(seen[word] for word in WORDS), seen


@given(
    st.lists(st.from_regex(r"(a|gpu|r1-n)0?[1-9]?[0-9]?", fullmatch=True), min_size=1, unique=True)
)
def test_list_of_hosts_keeps_its_order(hosts):
    assert list(expand_hosts(hosts_in_order(hosts))) == hosts


@pytest.mark.parametrize(
    ("kind", "ranks", "summary", "hint", "node"),
    [
        ("signal", [2], "was killed by SIGSEGV", None, "b"),
        ("signal", [2], "was killed by SIGKILL", "node memory", None),
        ("signal", [0, 2], "was killed by SIGSEGV", None, None),
        ("hang", [2, 3], "held up the others", None, "b"),
        ("error", [2], "raised CUDA error: uncorrectable ECC error encountered", None, "b"),
        ("error", [2], "raised CUDA error: device-side assert triggered", None, None),
        ("error", [2], "raised ValueError: bad batch", None, None),
    ],
)
def test_which_failures_count_against_a_node(kind, ranks, summary, hint, node):
    failure = Failure(kind, 1, ranks, [], summary, hint=hint)
    assert suspect(failure, dict(enumerate("aabb"))) == node


@pytest.mark.parametrize(
    ("third", "job", "will_do"),
    [
        ("gpu:a100:4(S:1)|old|64|500|idle~", {}, True),
        ("gpu:a100:4|old|64|500|allocated", {"Features": "new"}, False),
        ("gpu:v100:4|new|64|500|idle", {}, False),
        ("gpu:a100:4|new|32|500|idle", {}, False),
        ("gpu:a100:4|new|64|500|drained", {}, False),
        ("gpu:a100:4|new|64|500|idle*", {}, False),
        ("gpu:a100:4|new|64|500|idle", {"ExcNodeList": "n[3-5]"}, False),
    ],
)
def test_node_is_excluded_only_if_another_like_it_is_in_service(third, job, will_do):
    own = "gpu:a100:4(S:0-1)|new|64|500|mixed"
    nodes = parse_nodes(f"n1|{own}\nn2|{own}\nn3|{third}\n")
    assert (why_needed(job, ["n1", "n2"], ["n2"], nodes) is None) == will_do
