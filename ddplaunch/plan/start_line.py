"""Build the start-up line: what runs, where and since when. --dry-run gives the reasons."""

import time
from collections.abc import Sequence

from ddplaunch.base.ranges import compress_hosts
from ddplaunch.plan.assign import Assignment
from ddplaunch.plan.members import Member
from ddplaunch.plan.prepare import Setup


def start_line(
    setup: Setup, assignment: Assignment, members: Sequence[Member], spares: Sequence[Member] = ()
) -> str:
    allocation, on_gpus = setup.launch.allocation, any(d.gpu_id for d in setup.local.devices)
    where = f"on {compress_hosts(member.host for member in members)}"
    if spares:
        where += f", with {compress_hosts(spare.host for spare in spares)} to spare"
    started = ", ".join(
        [*allocation.job_words(), f"started {time.strftime('%Y-%m-%d %H:%M:%S')} {where}"]
    )
    return f"{assignment.summary(on_gpus)}; {started}"
