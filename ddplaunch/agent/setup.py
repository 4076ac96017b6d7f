"""All that an agent knows before the roll call. A dry run prints the same."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ddplaunch.detect.entry import Entry
from ddplaunch.options import Options
from ddplaunch.plan.devices import LocalRanks
from ddplaunch.plan.rank_config import Assignment
from ddplaunch.plan.shape import Launch
from ddplaunch.plan.start import Start


class Setup(NamedTuple):
    launch: Launch
    options: Options
    env: Mapping[str, str]
    entry: Entry
    host: str
    local: LocalRanks
    start: Start

    def log_folder(self, assignment: Assignment) -> Path | None:
        options = self.options
        if options.log_dir:
            return Path(options.log_dir)
        if any((*options.tee.values(), *options.redirects.values())):  # as torchrun does
            name = f"ddplaunch-{os.getuid()}-{assignment.run_id.replace('/', '_')}"
            return Path(self.env.get("TMPDIR", "/tmp"), name)
        return None

    def summary(self, assignment: Assignment) -> str:
        """The start-up line."""
        start = self.start
        method = "forked" if start.method == "fork" else f"spawned ({start.method_reason})"
        owner = "started for the script" if start.group == "ours" else "left to the script"
        parts = [
            assignment.summary(on_gpus=any(device.gpu_id for device in self.local.devices)),
            method
            + (f" with torch._dynamo ({start.preload_reason})" if start.preload_reason else ""),
            f"group {owner}" + (f" ({start.group_reason})" if start.group != "ours" else ""),
        ]
        if folder := self.log_folder(assignment):
            parts.append(f"logs in {folder}")
        return "; ".join(parts)
