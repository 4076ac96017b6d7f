"""What the tests of job files share."""

import os
import re
import subprocess
from pathlib import Path

from support.processes import ROOT, ddplaunch

CASES = ROOT / "tests" / "cases" / "job-files"
# Stands where Python would, and prints $NOTE and its arguments, each followed by a NUL.
RECORDER = '#!/bin/bash\nprintf "%s\\0" "${NOTE-}" "$@"\n'


def sbatch(*arguments, env=None, **how):
    """Run `ddplaunch sbatch`, with the test's own folder as the place for a site file."""
    return ddplaunch(
        "sbatch", *arguments, env={"XDG_CONFIG_HOME": Path.cwd(), **(env or {})}, **how
    )


def printed(*arguments, **how):
    result = sbatch(*arguments, **how)
    assert (result.status, result.err) == (0, "")
    return result.out


def directives(job_file):
    return re.findall("^#SBATCH (.*)", job_file, re.MULTILINE)


def write(name, text, mode=0o644):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def recorder():
    return str(write("recorder", RECORDER, 0o755).absolute())


def recorded(job_file, **env):
    """Run a job file made with `--python recorder()`: $NOTE, and what ddplaunch would be given."""
    done = subprocess.run(
        ["bash", job_file], env=env, stdout=subprocess.PIPE, check=True, timeout=60
    )
    note, *arguments = os.fsdecode(done.stdout).split("\0")[:-1]
    assert arguments[:2] == ["-m", "ddplaunch"]
    return note, arguments[2:]
