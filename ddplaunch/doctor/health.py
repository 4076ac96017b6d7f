"""Read what `ddplaunch doctor` shows of a node, as far as it takes no torch."""

import os
import platform
import resource
import shutil
from typing import Any

from ddplaunch.base.debug import ignoring
from ddplaunch.detect.interfaces import read_interfaces


def read_health(folder: str, token_file: str | None) -> dict[str, Any]:
    """`token_file` was just made in `folder` by rank 0, if it could write there."""
    shm_bytes = None
    with ignoring(OSError):
        shm_bytes = shutil.disk_usage("/dev/shm").free
    memlock_bytes, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    sight = "present" if os.path.isdir(folder) else "missing"
    if token_file and sight == "present":
        sight = "shared" if os.path.exists(token_file) else "separate"
    return {
        "python": platform.python_version(),
        "interfaces": [each._asdict() for each in read_interfaces() if each.running],
        "shm_free_bytes": shm_bytes,
        "memlock_bytes": None if memlock_bytes == resource.RLIM_INFINITY else memlock_bytes,
        "working_directory": sight,
    }
