"""All that an agent knows before the rendezvous."""

import os
from pathlib import Path
from typing import NamedTuple

from ddplaunch.detect.entry import Entry
from ddplaunch.plan.assign import Assignment
from ddplaunch.plan.prepare import Setup
from ddplaunch.plan.start import StartPlan


class NodePlan(NamedTuple):
    setup: Setup
    entry: Entry
    start: StartPlan

    def log_folder(self, assignment: Assignment) -> Path | None:
        options = self.setup.options
        if options.log_dir:
            return Path(self.setup.launch.scheduler.log_folder(options.log_dir))
        if any((*options.tee.values(), *options.redirects.values())):  # as torchrun does
            name = f"ddplaunch-{os.getuid()}-{assignment.launch_id.replace('/', '_')}"
            return Path(self.setup.env.get("TMPDIR", "/tmp"), name)
        return None
