"""Name the parts of a snapshot, and find the one that a job runs from."""

import os
import shutil
from collections.abc import Mapping
from typing import NamedTuple

from ddplaunch.base.errors import LaunchError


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

    def require(self) -> None:
        """Raise an error if the snapshot is gone, as Python would silently run today's code."""
        if not (os.path.isdir(self.startup) and os.path.isdir(self.code)):
            raise LaunchError(
                f"the job's snapshot {self.folder} is gone, or cannot be seen from "
                f"{os.uname().nodename}. Submit the job again with `ddplaunch sbatch --snapshot`."
            )

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def place_of(self, folder: str) -> str:
        """Return the copy of a project folder. For any other folder, return that of the root."""
        within = os.path.relpath(os.path.realpath(folder), os.path.realpath(self.original))
        copy = os.path.normpath(os.path.join(self.code, within))
        is_copied = within.split(os.sep)[0] != os.pardir and not os.path.islink(copy)
        return copy if is_copied and os.path.isdir(copy) else self.code


def _is_ours(entry: str) -> bool:
    return entry.endswith("/startup") and "/.ddplaunch/snapshots/" in entry


def in_use(env: Mapping[str, str]) -> Snapshot | None:
    """Return the snapshot that is on PYTHONPATH, if there is one."""
    entry = next(filter(_is_ours, env.get("PYTHONPATH", "").split(os.pathsep)), None)
    return Snapshot(os.path.dirname(entry)) if entry else None


def without_snapshot(env: Mapping[str, str]) -> dict[str, str]:
    """Take the snapshot off PYTHONPATH, so that a job submitted from here does not run it."""
    kept = dict(env)
    if in_use(env):
        entries = kept.pop("PYTHONPATH").split(os.pathsep)
        if others := [entry for entry in entries if not _is_ours(entry)]:
            kept["PYTHONPATH"] = os.pathsep.join(others)
    return kept
