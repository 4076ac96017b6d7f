"""Work out where Slurm will write a job's output."""

import glob
import os
import re
import string
import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

from ddplaunch.base.errors import UsageError
from ddplaunch.schedulers.slurm.file_names import fill_in

_UNKNOWN = dict.fromkeys(set(string.ascii_letters) - set("snt"), "\0")


class Log(NamedTuple):
    """This is one of sbatch's file name patterns, with the folder that it is relative to."""

    working_folder: str
    pattern: str

    def path(self, known: Mapping[str, str]) -> str:
        """Fill in the placeholders whose letters are `known`, and leave the others."""
        of_batch_step = {"s": "batch", "n": "0", "t": "0", **known}
        return os.path.join(self.working_folder, fill_in(self.pattern, of_batch_step))

    def find(self, known: Mapping[str, str]) -> str:
        """Return the path. An unknown placeholder stays in it, unless one file alone fits."""
        if "\0" in (pattern := self.path({**_UNKNOWN, **known})):
            found = glob.glob(glob.escape(pattern).replace("\0", "*"))
            if len(found) == 1 and not re.search("%[0-9]*[jJ]", fill_in(self.pattern, known)):
                return found[0]
        return self.path(known)

    def fixed_folder(self, known: Mapping[str, str]) -> str:
        """Return the deepest folder of the path that does not depend on an unknown value."""
        return os.path.dirname(self.path({**_UNKNOWN, **known}).partition("\0")[0])


def file_stem(job_name: str) -> str:
    composed = unicodedata.normalize("NFC", job_name)  # An accent on its own is no letter.
    return re.sub(r"[^\w.]+", "-", composed)[:50].strip("-.") or "job"


def guard(pattern: str, working_folder: str) -> str:
    """Protect a log's pattern from a `%` in the working folder, which Slurm would expand too."""
    folder = os.path.abspath(working_folder)
    whole = os.path.join(folder.replace("%", "%%"), pattern)
    if re.search(r"[\\\n\r]", whole):
        raise UsageError(
            f"Slurm cannot write a log to {whole!r}, as it holds a backslash or a line break. "
            "Give --output another, absolute path."
        )
    return whole if "%" in folder else pattern


def logs_of(directives: Mapping[str, str]) -> list[Log]:
    """Return standard output's log, then standard error's if it has its own."""
    folder = os.path.abspath(directives.get("chdir", "."))
    default = "slurm-%A_%a.out" if "array" in directives else "slurm-%j.out"
    patterns = [directives.get("output", default), directives.get("error")]
    return [Log(folder, pattern) for pattern in patterns if pattern]
