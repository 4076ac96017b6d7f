"""The parts of a snapshot, and how a job finds its own."""

import os
import shutil
from collections.abc import Mapping
from typing import NamedTuple

from ddplaunch.errors import LaunchError


class Snapshot(NamedTuple):
    folder: str

    @property
    def code(self) -> str:
        return os.path.join(self.folder, "code")

    @property
    def original(self) -> str:
        """A link to the project that it was taken of."""
        return os.path.join(self.folder, "original")

    @property
    def startup(self) -> str:
        """On the job's PYTHONPATH, for the `sitecustomize` in it."""
        return os.path.join(self.folder, "startup")

    def require(self) -> None:
        """Python skips a missing folder on its path, and would run today's code in silence."""
        if not (os.path.isdir(self.startup) and os.path.isdir(self.code)):
            raise LaunchError(
                f"the job's snapshot {self.folder} is gone, or cannot be seen from "
                f"{os.uname().nodename}. Submit the job again with `ddplaunch sbatch --snapshot`."
            )

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def place_of(self, folder: str) -> str:
        """The copy of a folder of the project; of any other folder, the copy of its root."""
        within = os.path.relpath(os.path.realpath(folder), os.path.realpath(self.original))
        copy = os.path.normpath(os.path.join(self.code, within))
        is_copied = within.split(os.sep)[0] != os.pardir and not os.path.islink(copy)
        return copy if is_copied and os.path.isdir(copy) else self.code


def _is_ours(entry: str) -> bool:
    return entry.endswith("/startup") and "/.ddplaunch/snapshots/" in entry


def in_use(env: Mapping[str, str]) -> Snapshot | None:
    entry = next(filter(_is_ours, env.get("PYTHONPATH", "").split(os.pathsep)), None)
    return Snapshot(os.path.dirname(entry)) if entry else None


def without_snapshot(env: Mapping[str, str]) -> dict[str, str]:
    """For a job that is submitted from one that has a snapshot."""
    kept = dict(env)
    if in_use(env):
        entries = kept.pop("PYTHONPATH").split(os.pathsep)
        if others := [entry for entry in entries if not _is_ours(entry)]:
            kept["PYTHONPATH"] = os.pathsep.join(others)
    return kept
