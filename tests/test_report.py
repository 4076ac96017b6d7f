"""The order of blame, for evidence that is hard to stage without GPUs or many nodes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddplaunch.agent.rank_exit import exit_of_code
from ddplaunch.comms.protocol import RankExit, RankStack
from ddplaunch.lead.blame import Evidence, NodeFault, blame
from ddplaunch.report.result import RunResult
from ddplaunch.report.text import describe_run
from ddplaunch.schedulers.interface import Advice

pytestmark = pytest.mark.unit

HOSTS = {rank: f"gpu{8 + rank // 2:02}" for rank in range(4)}


def of_ranks(stacks):
    return {rank: RankStack(rank, frames) for rank, frames in stacks.items()}


def text(failure):
    return describe_run(RunResult.of_failure(failure), Advice())


def test_under_nccl_the_victims_wait_outside_the_collective():
    watchdog = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)"
    aborted = exit_of_code(0, -6, [("/w/train.py", 41, "<module>")], watchdog)
    stacks = {
        1: [("/w/train.py", 41, "f")],
        2: [("/w/train.py", 41, "f")],
        3: [("/w/data.py", 17, "f")],
    }
    report = blame(Evidence(HOSTS, [aborted], stacks=of_ranks(stacks)))
    assert (report.kind, report.ranks, report.status) == ("hang", [3], 134)
    assert "ranks 0-2 wait at train.py:41; rank 3 on gpu09 is at data.py:17" in text(report)


@pytest.mark.parametrize(
    ("file", "blamed"), [("/w/data.py", [1, 3]), ("/usr/lib/python3.11/traceback.py", [3])]
)
def test_rank_that_was_cut_off_is_blamed_only_if_its_stack_shows_it_elsewhere(file, blamed):
    waiting = [("/w/train.py", 41, "f")]
    exits = [
        RankExit(rank, "communication", 1, "raised", frames=waiting, timed_out=rank != 1)
        for rank in range(3)
    ]
    stacks = of_ranks({1: [(file, 9, "f")], 3: [("/w/data.py", 17, "f")]})
    assert blame(Evidence(HOSTS, exits, stacks=stacks)).ranks == blamed


@given(st.permutations(range(3)), st.booleans())
def test_blame_does_not_depend_on_the_order_of_arrival(order, node_lost):
    endings = [
        RankExit(0, "communication", 1, "raised RuntimeError", "Connection closed by peer"),
        RankExit(1, "returned"),
        RankExit(2, "exit", 3, "exited with status 3"),
    ]
    losses = [NodeFault([3], "its agent died")] * node_lost
    report = blame(Evidence(HOSTS, [endings[n] for n in order], losses))
    assert (report.ranks, report.status) == (([3], 1) if node_lost else ([2], 3))


@given(
    st.lists(
        st.tuples(st.sampled_from(["error", "communication", "stopped"]), st.integers(1, 60)),
        min_size=1,
        max_size=40,
    )
)
def test_report_never_passes_25_lines(fates):
    hosts = {rank: f"n{rank}" for rank in range(len(fates))}
    stacks = {rank: [("t.py", size, "f")] * size for rank, (_, size) in enumerate(fates)}
    endings = [
        RankExit(rank, kind, 1, f"raised {'E' * size}", "timed out\n" * size, stacks[rank])
        for rank, (kind, size) in enumerate(fates)
    ]
    report = blame(Evidence(hosts, endings, stacks=of_ranks(stacks)))
    assert report.status != 0
    lines = text(report)
    for trace in filter(None, [report.trace, *report.other_traces]):
        lines = lines.replace(f"ddplaunch: in full, from {trace.who}:\n{trace.text}\n", "")
    assert len(lines.splitlines()) <= 25
