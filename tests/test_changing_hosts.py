"""Plain hosts come, go, come back and are swapped out."""

import re
import signal
from pathlib import Path

import pytest
from support.ledger import LEDGER, assert_no_two_copies, await_hosts, our_lines
from support.meetings import ENDPOINT, errors, run_on_hosts
from support.processes import succeeded, write

pytestmark = pytest.mark.local


def starter(hosts, *flags):
    return lambda host, *own: hosts.start(host, "ddplaunch", *ENDPOINT, *flags, *own, *LEDGER)


def runs_on(lead, *numbers):
    return await_hosts([f"gpu{n:02}" for n in numbers], lambda: lead.err)


def test_hosts_join_leave_and_come_back_without_using_a_restart(hosts):
    start = starter(hosts, "--nnodes=1:3", "--rdzv-conf=last_call_timeout=0")
    lead = start("gpu08")
    runs_on(lead, 8)
    second = start("gpu09")
    runs_on(lead, 8, 9)
    assert "disagree on --backend" in errors(start("gpu10", "--backend=mpi").finish())[0]
    third = start("gpu10")
    runs_on(lead, 8, 9, 10)
    write("slow-gpu09", "")
    hosts.filter("gpu09", "iifname != lo drop")  # the lead still hears it
    runs_on(lead, 8, 10)
    Path("slow-gpu09").unlink()
    hosts.filter("gpu09")
    runs_on(lead, 8, 10, 9)
    spare = start("gpu11")
    lead.wait_for("gpu11 has joined, and waits as a spare")
    third.process.send_signal(signal.SIGTERM)
    runs_on(lead, 8, 11, 9)
    assert errors(left := third.finish()) == [
        "SIGTERM took gpu10 out of the run. Start it again to rejoin."
    ]
    assert left.status == 143
    write("go", "")
    for each in (second, spare):
        succeeded(each.finish())
    assert_no_two_copies()
    assert [line.partition(":")[0] for line in our_lines(succeeded(lead.finish()).err)[:-1]] == [
        "gpu09 has joined; going on with 2 ranks on 2 nodes",
        "warning",
        "gpu10 has joined; going on with 3 ranks on 3 nodes",
        "gpu09 was lost",
        "gpu09 has joined; going on with 3 ranks on 3 nodes",
        "gpu11 has joined, and waits as a spare",
        "gpu10 has left, on SIGTERM; gpu11 takes over",
    ]


def test_host_whose_links_come_back_one_by_one_joins_again(hosts):
    lead, other = map(starter(hosts, "--nnodes=1:2"), hosts.nodes[:2])
    runs_on(lead, 8, 9)
    hosts.ip("gpu09", "link set eth0 down", "link set ib0 down")
    other.wait_for("trying to join it again")
    hosts.ip("gpu09", "link set eth0 up")
    lead.wait_for("gpu09 cannot join")
    hosts.ip("gpu09", "link set ib0 up")
    lead.wait_for("gpu09 has joined")
    write("go", "")
    assert [each.finish().status for each in (lead, other)] == [0, 0]


def test_host_that_crashes_twice_is_swapped_out_and_a_loss_with_no_spare_ends_the_run(hosts):
    start = starter(hosts, "--nnodes=4", "--spare-nodes=1", "--max-restarts=1")
    write("crash-gpu09", "")
    lead, *others = map(start, hosts.nodes)
    assert runs_on(lead, 8, 11, 10) == 2
    assert "gpu09 was blamed twice in a row; gpu11 takes over" in our_lines(lead.err)
    others[1].process.kill()
    result = lead.finish()
    assert [result.status, others[0].finish().status, others[2].finish().status] == [1, 1, 1]
    why, share, _, verdict = our_lines(result.err)[-4:]
    assert why == "the run cannot go on: no spare is left, and it needs 3 nodes"
    assert share.endswith("of the run's time was spent training")
    assert verdict == "failed: rank 2 on gpu10 was lost: its agent died"


def test_hosts_that_lose_the_lead_for_good_stop_and_say_so(hosts):
    lead, other = map(starter(hosts, "--nnodes=1:2", "--join-timeout=8"), hosts.nodes[:2])
    runs_on(lead, 8, 9)
    hosts.crash("gpu08")
    result = other.finish()
    assert result.status == 1
    assert "failed: the lead, with rank 0 on gpu08, was lost" in result.err.splitlines()[-1]


def test_group_of_a_real_script_grows_from_one_machine_to_two(hosts):
    script = """
        import torch, torch.distributed as dist
        while True:
            dist.all_reduce(total := torch.ones(1))
            if total > 1:
                break
            open("alone", "w").close()
        print("total", int(total))
    """
    line = ["ddplaunch", *ENDPOINT, "--nnodes=1:2", "--rdzv-conf=last_call_timeout=0"]
    lead = hosts.start("gpu08", *line, write("t.py", script))
    lead.wait_for("1 rank on 1 node")
    late = hosts.run("gpu09", *line, "t.py")
    assert succeeded(late).out == succeeded(lead.finish()).out == "total 2\n"
    assert not re.search("Traceback|failed", lead.err + late.err)


@pytest.mark.full
def test_host_that_hangs_twice_is_swapped_out(hosts):
    script = """
        import sys
        preloaded = "omegaconf" in sys.modules
        import os, time, omegaconf, torch.distributed as dist
        dist.barrier()
        time.sleep(1000 if os.uname().nodename == "gpu09" else 0)
        dist.barrier()
        print(preloaded, os.uname().nodename)
    """
    flags = ["--spare-nodes=1", "--max-restarts=1", "--timeout=5", write("t.py", script)]
    lead, swapped, spare = map(succeeded, run_on_hosts(hosts, 3, *ENDPOINT, *flags))
    assert (lead.out, swapped.out, spare.out) == ("True gpu08\n", "", "True gpu10\n")
    assert lead.err.count("failed: rank 1 on gpu09 held up the others") == 2
