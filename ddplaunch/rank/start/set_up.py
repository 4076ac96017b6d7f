"""Set up a rank, as soon as torch is imported in it."""

from ddplaunch.comms.preloading import Order
from ddplaunch.rank.api import world
from ddplaunch.rank.hooks import debug_checks, loader_workers, progress
from ddplaunch.rank.hooks.after_import import after_import
from ddplaunch.rank.hooks.monitor import RankMonitor
from ddplaunch.rank.hooks.teardown import Teardown


def _resume_trainers() -> None:
    from ddplaunch.rank.frameworks import transformers  # Most scripts have no need of it.

    transformers.install()


def set_up(order: Order, monitor: RankMonitor | None, teardown: Teardown) -> None:
    current = world.current()
    teardown.add(current.leave)
    teardown.add(current.call_off_group)
    if monitor:
        monitor.world = current
    if monitor and order.descriptors:
        monitor.sampler = progress.Sampler()
        loader_workers.install(watched=True)
    if order.descriptors and current.config.recovery.resume:
        after_import("transformers.trainer", _resume_trainers)
    if current.config.debug:
        debug_checks.install_checks()
    if order.descriptors and current.config.recovery.verify:
        from ddplaunch.rank.verify.observer import Observer  # Only --verify loads it.

        skipped = current.config.recovery.verify_skip
        teardown.at_scripts_end.append(Observer(current.config.world_size, skipped).finish)
    if order.group == "ours":
        current.start_group(before_script=True)
