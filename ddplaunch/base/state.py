"""Find the user's state folder, and write files in it."""

import errno
import os

from ddplaunch.base.debug import ignoring


def state_path(*names: str) -> str:
    home = os.environ.get("XDG_STATE_HOME", "")
    home = home if os.path.isabs(home) else os.path.expanduser("~/.local/state")
    return os.path.join(home, "ddplaunch", *names)


def make_folder(folder: str) -> bool:
    """Make a private folder and its missing parents. Return False if it existed already."""
    if not os.path.isabs(folder):
        raise OSError(errno.ENOENT, "this user has no home folder")
    if not os.path.lexists(parent := os.path.dirname(folder)):
        make_folder(parent)
    try:
        os.mkdir(folder, 0o700)
    except FileExistsError:
        return False
    return True


def write_file(path: str, text: str) -> None:
    """Write a file by a rename, so that a reader on any host sees all or none, with no lock."""
    draft = os.path.join(os.path.dirname(path), f".draft-{os.urandom(8).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(text)
        os.replace(draft, path)
    except OSError:
        with ignoring(OSError):
            os.unlink(draft)
        raise
