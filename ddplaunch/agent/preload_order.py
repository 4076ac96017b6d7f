"""What a preloader is told to import, and a rehearsal of that for a dry run."""

import os
import threading
from collections.abc import Mapping

from ddplaunch import wire
from ddplaunch.agent.preloader_client import start_preloader
from ddplaunch.detect.entry import Entry
from ddplaunch.options import Options
from ddplaunch.plan.devices import LocalRanks
from ddplaunch.plan.environment import set_after_fork
from ddplaunch.plan.start import StartPlan
from ddplaunch.preloading import Preload, Preloaded
from ddplaunch.processes import adopt_orphans
from ddplaunch.schedulers.base import Scheduler


def preload_order(
    options: Options, entry: Entry, start: StartPlan, scheduler: Scheduler, local: LocalRanks | None
) -> Preload:
    """`local` is None where the ranks will run on other nodes."""
    return Preload(
        *(start.preload, start.imports, entry, options.preload),
        rank_variables=set_after_fork(scheduler, local),
        terminals=[stream for stream in (0, 1, 2) if os.isatty(stream)],
        has_gpus=local is None or any(device.gpu is not None for device in local.devices),
        binds_cpus=bool(options.numa_binding),
    )


def rehearse(order: Preload, env: Mapping[str, str]) -> Preloaded:
    """Only an import shows its habits. It takes seconds, so torch alone is taken on trust."""
    if all(each.module.partition(".")[0] == "torch" for each in order.imports):
        return Preloaded([], [], [], None)
    adopt_orphans()
    preloader = start_preloader(order.entry, env, import_torch=True)

    def discard_output() -> None:
        while os.read(preloader.output, 1 << 16):
            pass

    try:
        threading.Thread(target=discard_output, daemon=True).start()
        preloader.send(wire.encode(order))
        if not (line := preloader.channel.makefile("rb").readline()):
            return Preloaded([], [], [], "importing torch ends the process")
        answer: Preloaded = wire.decode(line)
        preloader = preloader.succeeded_by(answer.pids)
        return answer
    finally:
        preloader.kill()
