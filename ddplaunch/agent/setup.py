"""All that an agent knows before the roll call. A dry run prints the same."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ddplaunch.detect.entry import Entry
from ddplaunch.options import Options
from ddplaunch.plan.devices import Share
from ddplaunch.plan.rank_config import Placement
from ddplaunch.plan.shape import Launch
from ddplaunch.plan.start import Start


class Setup(NamedTuple):
    launch: Launch
    options: Options
    env: Mapping[str, str]
    entry: Entry
    host: str
    share: Share
    start: Start

    def log_folder(self, placement: Placement) -> Path | None:
        options = self.options
        if options.log_dir:
            return Path(options.log_dir)
        if any((*options.tee.values(), *options.redirects.values())):  # as torchrun does
            name = f"ddplaunch-{os.getuid()}-{placement.run_id.replace('/', '_')}"
            return Path(self.env.get("TMPDIR", "/tmp"), name)
        return None

    def summary(self, placement: Placement) -> str:
        """The start-up line."""
        start = self.start
        method = "forked" if start.method == "fork" else f"spawned ({start.method_reason})"
        owner = "started for the script" if start.group == "ours" else "left to the script"
        parts = [
            placement.summary(on_gpus=any(slot.gpu_id for slot in self.share.slots)),
            method
            + (f" with torch._dynamo ({start.preload_reason})" if start.preload_reason else ""),
            f"group {owner}" + (f" ({start.group_reason})" if start.group != "ours" else ""),
        ]
        if folder := self.log_folder(placement):
            parts.append(f"logs in {folder}")
        return "; ".join(parts)
