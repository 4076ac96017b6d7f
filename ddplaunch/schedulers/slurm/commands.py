"""Calls to Slurm's commands."""

import re
import subprocess
import sys
from collections.abc import Mapping, Sequence

from ddplaunch.errors import LaunchError

_PATIENCE_S = 60


def call(command: Sequence[str], env: Mapping[str, str], text: str = "") -> str:
    """Run a Slurm command on `text` and return its output. Refusals are raised in its words."""
    try:
        done = subprocess.run(
            command,
            env=env,
            input=text,
            capture_output=True,
            errors="surrogateescape",
            timeout=_PATIENCE_S,
            start_new_session=True,
        )
    except FileNotFoundError:
        raise LaunchError(
            f"{command[0]} is not on PATH. Run this where Slurm's commands are installed."
        ) from None
    except subprocess.TimeoutExpired:
        raise LaunchError(
            f"{command[0]} gave no answer in {_PATIENCE_S} s. "
            "Check the controller with `scontrol ping`, then try again."
        ) from None
    if done.returncode != 0:
        raise LaunchError((done.stderr or done.stdout).strip() or f"{command[0]} failed.")
    if command[0] == "sbatch":  # a site's warnings, and the estimate of --test-only
        sys.stderr.write(done.stderr)
    return done.stdout


def show(kind: str, name: str, env: Mapping[str, str]) -> list[dict[str, str]]:
    """The records of `scontrol show KIND NAME`; none if Slurm cannot be asked or knows none.

    A value ends at its first space, so free text such as a job's name is not reliable.
    """
    try:
        output = call(["scontrol", "--details", "--oneliner", "show", kind, name], env)
    except LaunchError:
        return []
    records = (dict(re.findall(r"(?<!\S)([\w:/]+)=(\S*)", line)) for line in output.splitlines())
    return [record for record in records if record]
