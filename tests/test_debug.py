"""--debug: wrong scripts end with both sides named, and right ones run as before."""

import re

import pytest
from support.processes import SCRIPTS, ddplaunch, run, succeeded, write

pytestmark = pytest.mark.local

MISMATCH = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    if dist.get_rank():
        dist.send(torch.arange(12).view(1, 12), dst=0)
    else:
        dist.recv({buffer})
"""
SENT = "rank 1 sends int64 of shape [1, 12] at t.py:4, but rank 0 expects"


@pytest.mark.full
@pytest.mark.parametrize(
    ("buffer", "expected"),
    [
        ("torch.zeros(1, 12)", "float32 of shape [1, 12]"),
        ("torch.zeros(24), src=1", "float32 of shape [24]"),
    ],
    ids=["would-abort", "would-pass-in-silence"],
)
def test_wrong_buffer_ends_the_job_with_both_sides_named(buffer, expected):
    result = ddplaunch(
        "--debug", "--nproc-per-node=2", write("t.py", MISMATCH.format(buffer=buffer))
    )
    assert result.status == 1
    verdict = result.err.splitlines()[-1]
    assert f"{SENT} {expected} at t.py:6." in verdict
    assert re.search(r"stopped at t\.py:[46]: .*ddplaunch\.send and ddplaunch\.recv", verdict)
    assert "The debug level is set to DETAIL" in result.err


def test_init_checks_too_under_another_launcher():
    script = MISMATCH.format(buffer="torch.zeros(1, 12)").replace(
        'dist.init_process_group("gloo")', "import ddplaunch; ddplaunch.init()"
    )
    torchrun = ["torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--rdzv-endpoint=127.0.0.1:0", write("t.py", script)]
    result = run(*command, env={"DDPLAUNCH_DEBUG": 1})
    assert f"ddplaunch: error: {SENT} float32 of shape [1, 12] at t.py:6." in result.err


@pytest.mark.core
def test_right_calls_pass_and_wrong_ones_raise_in_place_of_hanging():
    script = """
        import torch, torch.distributed as dist
        from torch.distributed import P2POp, batch_isend_irecv, irecv, isend, new_group
        from ddplaunch import LaunchError, group
        rank = dist.get_rank()
        after, before = (rank + 1) % 4, (rank - 1) % 4

        for src in (before, None):  # a ring, in which nobody may wait for its peer
            buffer = torch.zeros(before + 1)
            pending = irecv(buffer, src)
            dist.send(torch.ones(rank + 1), after)
            pending.wait()
            assert buffer.sum() == before + 1
        steps = [P2POp(irecv, buffer, before), P2POp(isend, torch.zeros(rank + 1), after)]
        [work.wait() for work in batch_isend_irecv(steps)]
        assert buffer.sum() == 0

        pairs = [new_group([0, 2]), new_group(ranks=[3, 1])]
        if rank < 2:  # tags, and groups, keep messages apart
            works = [isend(torch.ones(n), rank + 2, pairs[rank], tag=n) for n in (1, 2)]
            works.append(isend(torch.ones(3), rank + 2, tag=1))
            [work.wait() for work in works]
        else:
            dist.recv(torch.zeros(3), rank - 2, tag=1)
            for n in (2, 1):
                assert dist.recv(torch.zeros(n), None, pairs[rank - 2], tag=n) == rank - 2
        assert dist.get_process_group_ranks(group([rank])) == [rank]
        new_group([rank], use_local_synchronization=True)

        try:
            new_group([rank % 2, rank % 2 + 2])
        except LaunchError as error:
            print(error)

        dist.barrier()
        if rank == 1:
            posted = irecv(torch.zeros(3, 2), 3, pairs[1])
        dist.barrier()
        if rank == 3:
            try:
                isend(torch.zeros(2, 3), 1, pairs[1])
            except LaunchError as error:
                print(error)
        dist.barrier()
        dist.all_reduce(torch.ones(1 + (rank == 2)))
    """
    result = ddplaunch("--debug", "--nproc-per-node=4", "--timeout=60", write("t.py", script))
    lines = sorted(line for line in result.out.splitlines() if not line.startswith("["))
    assert len(lines) == 5, result.out + result.err[-3000:]
    assert lines[0].startswith(
        "rank 3 sends float32 of shape [2, 3] at t.py:40, "
        "but rank 1 expects float32 of shape [3, 2] at t.py:36."
    )
    for line in lines[1:]:
        assert "disagree: ranks 0,2 named [0, 2]; ranks 1,3 named [1, 3]." in line
        assert line.endswith("use ddplaunch.group(ranks).")
    assert "Detected mismatch between collectives" in result.err


@pytest.mark.full
@pytest.mark.parametrize("start", ["dist.init_process_group('gloo')", "ddplaunch.init()"])
def test_ddp_trains(start):
    script = f"""
        import ddplaunch, torch, torch.distributed as dist
        {start}
        layer = torch.nn.Linear(1, 1, bias=False)
        model = torch.nn.parallel.DistributedDataParallel(layer)
        for _ in range(3):
            model(torch.tensor([2.0 * dist.get_rank()])).sum().backward()
        print("gradient", layer.weight.grad.item())
    """
    result = succeeded(ddplaunch("--debug", "--nproc-per-node=2", write("t.py", script)))
    assert result.out.splitlines().count("gradient 3.0") == 2


def test_our_own_messages_pass_the_checks():
    result = ddplaunch("--debug", "--nproc-per-node=4", SCRIPTS / "exchange.py", "gloo", 10)
    assert succeeded(result).out.splitlines().count("ok") == 4
