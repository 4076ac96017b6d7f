"""Remember, across restarts and requeues, where each training call of this launch has saved.

The record is in the user's state folder, since a script may name another folder at each start.
Only rank 0 uses it.
"""

import itertools
import json
import os
import sys
from pathlib import Path
from typing import Any

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError
from ddplaunch.base.state import make_folder, state_path, write_file
from ddplaunch.plan.rank_config import RankConfig
from ddplaunch.rank.saves import ownership

_IDLE_LIMIT = 3


def _read(path: Path) -> dict[str, Any]:
    with ignoring(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_text()))
    return {}


class RunRecord:
    def __init__(self, config: RankConfig) -> None:
        self.folder = Path(state_path("resume", config.run_id))
        self.key = f"{ownership.this_run()['arguments']}-0"
        with ignoring(OSError):
            make_folder(str(self.folder))
            self.key = self._identify_launch(config)
        self.path = self.folder / f"{self.key}.json"
        self._record: dict[str, Any] = {"calls": {}, "start": config.requeues, "idle": 0}
        self._record |= _read(self.path)
        self._record["idle"] += self._record["start"] != config.requeues
        self._record["start"] = config.requeues
        self._write()

    def _identify_launch(self, config: RankConfig) -> str:
        """Return a key that this launch has at every start, as a job may run several."""
        arguments, script = ownership.this_run()["arguments"], os.path.basename(sys.argv[0])
        identity, equals = f"{config.launch_id}:{config.master_port}", 0
        for number in itertools.count():
            path = self.folder / f"start-{config.requeues}-launch-{number}"
            try:
                path.touch(exist_ok=False)
                break
            except FileExistsError:
                if (other := _read(path)).get("launch") == identity:
                    return str(other["key"])
                equals += other.get("arguments") == arguments
        key = f"{arguments}-{equals}"
        # A job's only launch is the same one, even if the clock is in its arguments.
        earlier = sorted(self.folder.glob("start-*-launch-0"), key=os.path.getmtime)[:-1]
        if earlier and number == 0 and not list(self.folder.glob("start-*-launch-1")):
            before = _read(earlier[-1])
            key = before["key"] if before.get("script") == script else key
        facts = {"launch": identity, "arguments": arguments, "script": script, "key": key}
        write_file(str(path), json.dumps(facts))
        return key

    def check_progress(self) -> None:
        """Raise if the starts before this one have all ended where they began."""
        if self._record["idle"] >= _IDLE_LIMIT + self._record.get("has_saved", False):
            steps = [call["step"] for call in self._record["calls"].values() if "step" in call]
            raise LaunchError(
                f"{_IDLE_LIMIT} starts in a row have saved nothing beyond step "
                f"{steps[-1] if steps else 0}. Give the job more time, or lower --save-every."
            )

    def call(self, number: int) -> dict[str, Any]:
        return dict(self._record["calls"].get(str(number), {}))

    def note(self, number: int, **facts: Any) -> None:
        before = self.call(number)
        if any(facts.get(name, 0) > before.get(name, 0) for name in ("step", "scripts_step")):
            self._record |= {"idle": 0, "has_saved": True}
        self._record["calls"][str(number)] = before | facts
        self._write()

    def _write(self) -> None:
        with ignoring(OSError):  # The saves are then found only if their folder stays the same.
            write_file(str(self.path), json.dumps(self._record))


_records: dict[str, RunRecord] = {}


def of(config: RankConfig) -> RunRecord:
    if config.run_id not in _records:
        _records[config.run_id] = RunRecord(config)
    return _records[config.run_id]
