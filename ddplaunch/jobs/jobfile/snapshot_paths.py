"""Name the parts of a snapshot, and find the one that a job runs from."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError
from ddplaunch.detect.entry import Entry

SNAPSHOT_VARIABLE = "DDPLAUNCH_SNAPSHOT"


class Snapshot(NamedTuple):
    folder: str

    @property
    def code(self) -> str:
        return os.path.join(self.folder, "code")

    @property
    def original(self) -> str:
        """Return the path of the link to the project that was copied."""
        return os.path.join(self.folder, "original")

    @property
    def startup(self) -> str:
        """Return the folder that goes on the job's PYTHONPATH, for its `sitecustomize`."""
        return os.path.join(self.folder, "startup")

    @property
    def working_folder(self) -> str:
        return self.folder.rpartition("/.ddplaunch/")[0] or "/"

    def require(self) -> None:
        """Raise an error if the snapshot is gone, as Python would silently run today's code."""
        sees_project = os.path.isdir(self.working_folder)
        if sees_project and not (os.path.isdir(self.startup) and os.path.isdir(self.code)):
            raise LaunchError(
                f"the job's snapshot {self.folder} is gone, or cannot be seen from "
                f"{os.uname().nodename}. Run today's code with `ddplaunch resubmit --new-code`."
            )

    def on_path(self, env: Mapping[str, str]) -> dict[str, str]:
        """Put the snapshot back on PYTHONPATH, which the job's script may have replaced."""
        entries = list(filter(None, env.get("PYTHONPATH", "").split(os.pathsep)))
        if os.pathsep in self.startup or entries[:1] == [self.startup]:
            return dict(env)
        return {**env, "PYTHONPATH": os.pathsep.join([self.startup, *entries])}

    def entry_as_submitted(self, entry: Entry) -> Entry:
        """Run a shell script from its copy if it has changed, since no hook reaches a shell."""
        if entry.kind == "program" and os.sep in entry.target:
            return entry._replace(target=self._as_submitted(entry.target))
        if entry.kind == "program" and entry.target in ("bash", "sh", "zsh") and entry.arguments:
            script, *rest = entry.arguments
            return entry._replace(arguments=[self._as_submitted(script), *rest])
        return entry

    def _as_submitted(self, path: str) -> str:
        folder = self.place_of(os.path.dirname(path) or ".")
        copy = os.path.join(folder, os.path.basename(path))
        is_inside = os.path.realpath(path).startswith(os.path.realpath(self.original) + os.sep)
        if not is_inside or not os.path.isfile(copy):
            return path
        with ignoring(OSError):
            if os.stat(path).st_mtime_ns == os.stat(copy).st_mtime_ns:
                return path
        return copy

    def place_of(self, folder: str) -> str:
        """Return the copy of a project folder. For any other folder, return that of the root."""
        within = os.path.relpath(os.path.realpath(folder), os.path.realpath(self.original))
        copy = os.path.normpath(os.path.join(self.code, within))
        is_copied = within.split(os.sep)[0] != os.pardir and not os.path.islink(copy)
        return copy if is_copied and os.path.isdir(copy) else self.code


def _is_ours(entry: str) -> bool:
    return entry.endswith("/startup") and "/.ddplaunch/snapshots/" in entry


def in_use(env: Mapping[str, str]) -> Snapshot | None:
    """Return the job's snapshot. The job files of earlier releases name it only on PYTHONPATH."""
    if folder := env.get(SNAPSHOT_VARIABLE):
        return Snapshot(folder)
    entry = next(filter(_is_ours, env.get("PYTHONPATH", "").split(os.pathsep)), None)
    return Snapshot(os.path.dirname(entry)) if entry else None


def without_snapshot(env: Mapping[str, str]) -> dict[str, str]:
    """Take the snapshot off PYTHONPATH, so that a job submitted from here does not run it."""
    kept = {name: value for name, value in env.items() if name != SNAPSHOT_VARIABLE}
    if in_use(env):
        entries = kept.pop("PYTHONPATH", "").split(os.pathsep)
        if others := [entry for entry in entries if entry and not _is_ours(entry)]:
            kept["PYTHONPATH"] = os.pathsep.join(others)
    return kept
