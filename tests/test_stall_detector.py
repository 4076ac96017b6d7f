"""The lead's judgement of stalls and slow ranks, on a made-up clock."""

import random

import pytest

from ddplaunch.base.options import Recovery
from ddplaunch.comms import protocol
from ddplaunch.lead import events
from ddplaunch.lead.membership import Membership
from ddplaunch.lead.progress import Stragglers
from ddplaunch.lead.run import Run
from ddplaunch.lead.stack_groups import group_live_stacks
from ddplaunch.plan.assign import Site
from ddplaunch.plan.members import Member
from ddplaunch.plan.network import InterfaceSettings

pytestmark = pytest.mark.unit

STACKS = [
    protocol.RankStack(0, [("/w/train.py", 41, "step")], waits=True),
    protocol.RankStack(1, [("/w/data.py", 17, "load")]),
]


def story(progress_at, until, stall_s=None):
    """When the lead says something, or orders a stop."""
    site = Site("run", "launch", "", 0, {"n": InterfaceSettings("lo", {})})
    run = Run(
        Membership([Member("gpu08", "", "n", 1, [None] * 2)], None),
        site,
        Recovery(stall_timeout=stall_s),
        0,
        0,
    )
    agenda, found = list(progress_at), []
    while (now := min([run.deadline, *agenda[:1]])) < until:
        due = agenda[:1] == [now] and agenda.pop(0) is not None
        run.handle(protocol.Progress(0, True) if due else events.Tick(), now, "n")
        while effects := run.take_effects():
            for effect in effects:
                order = getattr(effect, "order", None)
                if isinstance(order, protocol.SendStacks):
                    run.handle(protocol.Stacks(0, order.request, STACKS), now, "n")
                elif isinstance(order, protocol.Stop):
                    return [*found, (now, "stop")]
                elif isinstance(effect, events.Say):
                    found.append((now, effect.text))
    return found


def test_each_stall_gets_one_warning_with_the_stack():
    (first_at, text), (second_at, _) = story([1, 2, 1002], until=10**6)
    assert (first_at, second_at) == (302, 1002 + 3 * 1000)
    assert text.startswith("warning: rank 1 on gpu08 held up the others for 300 s")
    assert 'File "/w/data.py", line 17, in load' in text


def test_pauses_that_have_been_usual_get_none():
    assert story([0, 200, 700, 1900], until=3000) == []


@pytest.mark.parametrize(("progress_at", "stop_at"), [([], 200), ([150], 170), ([5, 24, 43], 63)])
def test_stall_timeout_is_ten_times_as_long_before_the_first_progress(progress_at, stop_at):
    assert story(progress_at, until=10**6, stall_s=20) == [(stop_at, "stop")]


def stack(rank, file="/w/train.py", **fields):
    return protocol.RankStack(rank, [(file, 1 + rank, "step")], **fields)


BACKWARD = "/site-packages/torch/autograd/graph.py"


@pytest.mark.parametrize(
    ("stacks", "blamed"),
    [
        ([stack(r, calls={"0": n}, uses_gpu=True) for r, n in enumerate([66, 65, 66])], [1]),
        ([stack(0, calls={"0": 9}), stack(1, BACKWARD, calls={"0": 4})], [0]),
        ([stack(0, BACKWARD, calls={"0": 9}), stack(1, BACKWARD, calls={"0": 8})], [1]),
        ([stack(0, BACKWARD, calls={"0": 9}), stack(1, BACKWARD, calls={"0": 9})], []),
        ([stack(0, calls={"0": 9}, uses_gpu=True), protocol.RankStack(1, ())], [1]),
        (
            [
                stack(0, calls={"0": 5, "1": 3}, uses_gpu=True),
                stack(1, calls={"0": 4, "2": 8}, uses_gpu=True),
                stack(2, calls={"0": 4, "2": 7}, uses_gpu=True),
            ],
            [2],
        ),
    ],
    ids=["behind", "sends", "inside-torch", "all-wait", "silent", "subgroup"],
)
def test_rank_that_the_others_wait_for(stacks, blamed):
    by_rank = {each.rank: each for each in stacks}
    assert group_live_stacks(by_rank, by_rank, dict.fromkeys(by_rank, "gpu08"))[1] == blamed


def named(seed, shares, seconds):
    """The first verdict, and its time, for ranks that wait in these shares of their samples."""
    dice, stragglers = random.Random(seed), Stragglers(range(len(shares)), 0)
    for now in range(1, seconds):
        samples = [(r, 10, sum(dice.random() < p for _ in range(10))) for r, p in enumerate(shares)]
        if slow := stragglers.take(samples, now):
            return now, list(slow)
    return None


@pytest.mark.parametrize("ranks", [2, 8])
def test_rank_that_is_30_percent_slower_is_named_within_a_minute(ranks):
    for seed in range(100):
        assert named(seed, [0.05] + [0.27] * (ranks - 1), 60)[1] == [0]


@pytest.mark.parametrize("share", [0.05, 0.5])
def test_chance_names_no_rank_in_an_hour(share):
    assert named(0, [share] * 16, 3600) is None
