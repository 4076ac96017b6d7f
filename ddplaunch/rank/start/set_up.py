"""Set up a rank, as soon as torch is imported in it."""

from ddplaunch.comms.preloading import Order
from ddplaunch.rank.api import world
from ddplaunch.rank.hooks import debug_checks, loader_workers, progress, trainer_callback
from ddplaunch.rank.hooks.after_import import after_import
from ddplaunch.rank.hooks.monitor import RankMonitor
from ddplaunch.rank.hooks.teardown import Teardown


def set_up(order: Order, monitor: RankMonitor | None, teardown: Teardown) -> None:
    current = world.current()
    teardown.add(current.leave)
    teardown.add(current.call_off_group)
    if monitor:
        monitor.world = current
    if monitor and order.descriptors:
        monitor.sampler = progress.Sampler()
        loader_workers.install(watched=True)
    if order.descriptors and "time-limit" in current.config.recovery.requeue_on:
        after_import("transformers.trainer", trainer_callback.install)
    if current.config.debug:
        debug_checks.install_checks()
    if order.group == "ours":
        current.start_group(before_script=True)
