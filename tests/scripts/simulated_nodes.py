"""Hold a real rendezvous of SIZE nodes in two processes: `lead SIZE`, and `members SIZE`.

Only the nodes' facts are made up. The members print how long it took them all to get their plans.
"""

import asyncio
import gc
import os
import sys
import time

from ddplaunch import schedulers
from ddplaunch.base.options import Options
from ddplaunch.base.processes import allow_many_files
from ddplaunch.comms.protocol import Start
from ddplaunch.comms.rendezvous.join import attend
from ddplaunch.detect.interfaces import Interface
from ddplaunch.plan.assign import assign
from ddplaunch.plan.members import Member
from ddplaunch.plan.prepare import Setup
from ddplaunch.plan.shape import plan_launch
from ddplaunch.schedulers.interface import Allocation

role, size = sys.argv[1], int(sys.argv[2])
step = {
    "SLURM_JOB_ID": "1",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": f"n[0-{size - 1}]",
    "SLURM_STEP_NUM_TASKS": str(size),
    "SLURM_STEP_TASKS_PER_NODE": f"1(x{size})",
    **dict.fromkeys(("SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID"), "0"),
}
LAUNCH = plan_launch(Options(), step, schedulers.detect(step))


class Simulated(Allocation):
    task = None

    def __init__(self, task):
        self.task = task


async def node(n):
    allocation = Simulated(LAUNCH.task._replace(rank=n, node_rank=n, leads=n == 0))
    cards = [
        Interface(name, [f"10.{subnet}.{n // 250}.{n % 250 + 1}"], 16, 10_000, name == "ib0")
        for name, subnet in (("eth0", 80), ("ib0", 81))
    ]
    me = Member(f"n{n}", f"stack{n}", f"token{n}", size, [None], node_rank=n, interfaces=cards)
    launch = LAUNCH._replace(allocation=allocation, rank=n, node_rank=n)
    link, _, gathered = await attend(Setup(launch, Options(), os.environ, me.host, None), me, print)
    if gathered:
        for member, part in zip(
            gathered.members, assign(gathered.members, gathered.site), strict=True
        ):
            gathered.links[member.token].send(Start(0, part))
            await gathered.links[member.token].flush()
    return await link.receive()


async def members():
    allow_many_files()
    gc.disable()  # real nodes do not share one collector
    started = time.perf_counter()
    attending = []
    for n in range(1, size):
        attending.append(asyncio.ensure_future(node(n)))
        await asyncio.sleep(0)  # else all nodes' retry timers would expire on this one core
    meetings = await asyncio.gather(*attending)
    print(time.perf_counter() - started)
    assert [each.assignment.layout.ranks for each in meetings] == [[n] for n in range(1, size)]
    assert {each.assignment.interface for each in meetings} == {"ib0"}


asyncio.run(node(0) if role == "lead" else members())
