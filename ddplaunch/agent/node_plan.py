"""All that an agent knows before the rendezvous."""

import os
from pathlib import Path
from typing import NamedTuple

from ddplaunch.agent.preloader_client import Preloader, start_preloader
from ddplaunch.detect.entry import Entry
from ddplaunch.plan.assign import Assignment
from ddplaunch.plan.environment import node_environment
from ddplaunch.plan.prepare import Setup
from ddplaunch.plan.start import StartPlan
from ddplaunch.preloading import Order


class NodePlan(NamedTuple):
    setup: Setup
    entry: Entry
    start: StartPlan

    def start_preloader(self) -> Preloader:
        setup = self.setup
        env = node_environment(setup.env, setup.local, setup.options)
        order = Order.of(self.entry, self.start, setup.options)
        return start_preloader(order, self.start.preload, env)

    def log_folder(self, assignment: Assignment) -> Path | None:
        options = self.setup.options
        if options.log_dir:
            return Path(self.setup.launch.scheduler.log_folder(options.log_dir))
        if any((*options.tee.values(), *options.redirects.values())):  # as torchrun does
            name = f"ddplaunch-{os.getuid()}-{assignment.launch_id.replace('/', '_')}"
            return Path(self.setup.env.get("TMPDIR", "/tmp"), name)
        return None
