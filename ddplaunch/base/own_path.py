"""Keep a user's files from replacing the modules that we need.

This module imports none of those modules itself.
"""

import sys


def drop_working_directory() -> None:
    """Undo what `python -m` adds to sys.path."""
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
