"""Warn of a framework whose release we do not know."""

import functools
import os

from ddplaunch.base.errors import say


@functools.cache
def can_resume(name: str, version: str, tested_major: str, has_our_names: bool) -> bool:
    """`has_our_names` says whether this release has the inner methods that we wrap."""
    if os.environ.get("RANK") == "0":
        if not has_our_names:
            say(f"warning: {name} {version} will not save for a requeue. Use {tested_major}.x.")
        elif version.partition(".")[0] != tested_major:
            say(f"warning: we do not know {name} {version}. Check that a warned job resumes.")
    return has_our_names
