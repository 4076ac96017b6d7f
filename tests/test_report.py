"""The order of blame, for evidence that is hard to stage without GPUs or many nodes."""

from hypothesis import given
from hypothesis import strategies as st

from ddplaunch.agent.rank_exit import RankExit, exit_of_code
from ddplaunch.lead.blame import Evidence, NodeLoss, explain

HOSTS = {rank: f"gpu{8 + rank // 2:02}" for rank in range(4)}


def dump(file, line):
    return f'Thread 0x1 (most recent call first):\n  File "{file}", line {line} in <module>\n'


def test_under_nccl_the_victims_wait_outside_the_collective():
    watchdog = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)"
    aborted = exit_of_code(0, -6, dump("/w/train.py", 41), watchdog, False)
    stacks = {
        1: [("/w/train.py", 41, "f")],
        2: [("/w/train.py", 41, "f")],
        3: [("/w/data.py", 17, "f")],
    }
    report = explain(Evidence(HOSTS, [aborted], stacks=stacks))
    assert (report.kind, report.ranks, report.status) == ("hang", [3], 134)
    assert "ranks 0-2 wait at train.py:41; rank 3 on gpu09 is at data.py:17" in report.text


@given(st.permutations(range(3)), st.booleans())
def test_blame_does_not_depend_on_the_order_of_arrival(order, node_lost):
    endings = [
        RankExit(0, "communication", 1, "raised RuntimeError", "Connection closed by peer"),
        RankExit(1, "returned"),
        RankExit(2, "exit", 3, "exited with status 3"),
    ]
    losses = [NodeLoss("gpu09", [3], "its agent died")] * node_lost
    report = explain(Evidence(HOSTS, [endings[n] for n in order], losses))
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
    report = explain(Evidence(hosts, endings, stacks=stacks))
    if {kind for kind, _ in fates} == {"stopped"}:
        assert report is None
    else:
        assert len(report.text.splitlines()) <= 25
