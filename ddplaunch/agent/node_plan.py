"""This module holds what an agent knows before the rendezvous."""

import os
from pathlib import Path
from typing import NamedTuple

from ddplaunch.agent.preloader_client import Preloader, start_preloader
from ddplaunch.comms.preloading import Order
from ddplaunch.detect.entry import Entry
from ddplaunch.plan.assign import Assignment
from ddplaunch.plan.prepare import Setup, node_environment
from ddplaunch.plan.start import StartPlan


class NodePlan(NamedTuple):
    """One node's setup, the program that its ranks run, and the way in which they start."""

    setup: Setup
    entry: Entry
    start: StartPlan

    def start_preloader(self) -> Preloader:
        setup = self.setup
        env = node_environment(setup.env, setup.local, setup.options.logging)
        order = Order.of(
            self.entry, self.start, setup.options.startup, setup.options.recovery.watch
        )
        return start_preloader(order, self.start.preload, env)

    def log_folder(self, assignment: Assignment) -> Path | None:
        """Return the folder for the ranks' log files, or None if there are to be none."""
        logging = self.setup.options.logging
        if logging.log_dir:
            return Path(self.setup.launch.allocation.log_folder(logging.log_dir))
        if any(logging.tee.values()) or any(logging.redirects.values()):
            # torchrun also uses a temporary folder for these.
            name = f"ddplaunch-{os.getuid()}-{assignment.launch_id.replace('/', '_')}"
            return Path(self.setup.env.get("TMPDIR", "/tmp"), name)
        return None
