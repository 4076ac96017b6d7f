"""Fill in sbatch's placeholders in file names, such as %j."""

import re
from collections.abc import Mapping

NO_TASK = "4294967294"  # Slurm puts this for %a outside an array.


def fill_in(pattern: str, known: Mapping[str, str]) -> str:
    """Fill in the placeholders whose letters are `known`, and leave the others."""
    if known.get("a", "").isdecimal():
        known = {**known, "b": known["a"][-1]}

    def fill(match: re.Match[str]) -> str:
        value = {"%": "%", **known}.get(match[2], match[0])
        return value.zfill(min(int(match[1] or 0), 10)) if value.isdecimal() else value

    return re.sub(r"%([0-9]*)([%A-Za-z])", fill, pattern)
