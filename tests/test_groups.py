"""group(): the decision as a pure function, then on real ranks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.gpus import REAL_GPU, communicators, needs_gpu, standin
from support.processes import ddplaunch, succeeded, write

from ddplaunch import LaunchError
from ddplaunch.plan.groups import GroupRequest, plan_groups

pytestmark = pytest.mark.local

labels = st.lists(st.sampled_from([None, *"abcd"]), min_size=1, max_size=12)


def lists_for(labels):
    """Ranks with one label form a group."""
    return [[r for r, other in enumerate(labels) if label and other == label] for label in labels]


@given(labels, st.randoms(use_true_random=False))
def test_each_group_is_made_once_however_its_members_order_it(labels, draw):
    lists = lists_for(labels)
    groups = plan_groups([GroupRequest(draw.sample(own, len(own))) for own in lists])
    assert groups == plan_groups([GroupRequest(own) for own in lists])
    for rank, own in enumerate(lists):
        assert [list(g.ranks) for g in groups if rank in g.ranks] == ([own] if own else [])


@given(labels.filter(lambda labels: len(labels) > 1), st.data())
def test_one_wrong_member_is_always_caught_and_its_caller_named(labels, data):
    lists = lists_for(labels)
    rank, other, *_ = data.draw(st.permutations(range(len(labels))))
    lists[rank] = sorted(set(lists[rank]) ^ {other})
    with pytest.raises(LaunchError, match=rf"rank {rank} (named|called)"):
        plan_groups([GroupRequest(own) for own in lists])


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ([[0, 2], [0, 2]], r"rank 0 called group\(\[0, 2\]\)\. Name only ranks from 0 to 1\."),
        ([[0], [1, -1]], r"rank 1 called .* from 0 to 1\."),
        ([[0, 0], []], r"Name each rank once\."),
        ([[0], [0]], r"rank 1 called .* pass an empty list\."),
        ([[0, 1], [], [2]], r"disagree: rank 0 named \[0, 1\]; rank 1 named \[\]\. Give"),
        ([[rank, (rank + 1) % 99] for rank in range(99)], r"\[7, 8\]; and 91 more lists\. Give"),
    ],
)
def test_bad_lists_are_refused(lists, message):
    with pytest.raises(LaunchError, match=message):
        plan_groups([GroupRequest(own) for own in lists])


@pytest.mark.parametrize(
    ("places", "labels", "backends"),
    [
        ("0:0 0:0 0:0 0:1 0:2 0:3", "abcabc", ["nccl", "nccl", "nccl"]),
        ("0:0 0:0 0:0 0:1 0:2 0:3", "aaabbb", [None, "nccl"]),
        ("0:0 1:0 2: 2:", "aabb", ["nccl", None]),
        ("0:0 1:0 2: 2:", "abab", [None, None]),
        ("0:MIG-a 0:MIG-b 1:MIG-c 1:MIG-d", "aabb", [None, None]),
        ("0:MIG-a 0:MIG-b 1:MIG-c 1:MIG-d", "abab", ["nccl", "nccl"]),
        ("0:0 0:1 1:0 1:1", "aabb", [None, None]),  # the world has NCCL, unless the user said no
    ],
)
def test_group_gets_nccl_when_each_member_has_a_gpu_of_its_own(places, labels, backends):
    places = [config.split(":") for config in places.split()]
    pairs = zip(lists_for(labels), places, strict=True)
    requests = [GroupRequest(own, int(node), gpu or None) for own, (node, gpu) in pairs]
    assert [group.backend for group in plan_groups(requests)] == backends


@pytest.mark.standin
def test_masters_share_a_gpu_and_each_pair_gets_nccl_and_wrong_lists_raise_everywhere():
    script = """
        import torch, torch.distributed as dist, ddplaunch
        rank = dist.get_rank()
        def total(ranks):
            if group := ddplaunch.group(ranks):
                dist.all_reduce(value := torch.tensor(rank).cuda(), group=group)
                return value.item()
        assert total([rank % 3 + 3, rank % 3]) == 2 * (rank % 3) + 3
        try:
            total([0, 4] if rank == 0 else [rank % 3, rank % 3 + 3])
        except ddplaunch.LaunchError as error:
            print(error)
        assert total(range(3) if rank < 3 else []) == (3 if rank < 3 else None)
    """
    result = ddplaunch("--devices=0,0,0,1,2,3", write("t.py", script), env=standin("0,1,2,3"))
    message, *others = succeeded(result).out.splitlines()
    assert others == [message] * 5
    assert "rank 0 named [0, 4]; ranks 1,4 named [1, 4]; rank 3 named [0, 3]." in message
    gpus = [0, 0, 0, 1, 2, 3]
    assert communicators() == {rank: [f"2 on GPU {gpu}"] for rank, gpu in enumerate(gpus)}


@needs_gpu
def test_real_gpu_rank_gets_nccl_inside_a_gloo_world():
    script = """
        import torch, torch.distributed as dist, ddplaunch
        ctx = ddplaunch.init()
        own = ddplaunch.group([ctx.rank])
        dist.all_reduce(torch.ones(1, device=ctx.device), group=own)
        print(ctx.rank, ctx.backend, dist.get_backend(own))
    """
    result = succeeded(ddplaunch("--devices=0,cpu", write("t.py", script), env=REAL_GPU))
    assert sorted(result.out.splitlines()) == ["0 gloo nccl", "1 gloo gloo"]
