"""Give each launch a secret, and prove that we know it without sending it."""

import hmac
import os
import stat
from collections.abc import Mapping
from pathlib import Path

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError
from ddplaunch.base.state import make_folder
from ddplaunch.plan.prepare import SECRET_VARIABLE
from ddplaunch.plan.shape import Launch

FIX = f"Run as one user with one home folder, or give every host the same {SECRET_VARIABLE}."


def secret_of(launch: Launch, env: Mapping[str, str]) -> str:
    """Return the secret that was given, or else derive one from the key in the user's home."""
    if given := env.get(SECRET_VARIABLE):
        return given
    # One host's tasks meet on loopback, which stays open to that host's users in any case.
    if launch.size == 1 or (launch.task and launch.task.on_one_host):
        return ""
    path = Path(env.get("HOME") or os.path.expanduser("~"), ".config/ddplaunch/key")
    try:
        return proof(_read_key(path), launch.identity)
    except OSError as error:
        raise LaunchError(f"cannot keep a key in {path}: {error.strerror}. {FIX}") from None


def _read_key(path: Path) -> str:
    if not path.exists():
        make_folder(str(path.parent))
        draft = path.with_name(f".key-{os.urandom(8).hex()}")
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                file.write(os.urandom(32).hex())
            with ignoring(FileExistsError):  # Of the hosts that start together, the first wins.
                os.link(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    key, facts = path.read_text(errors="replace").strip(), path.stat()
    if not key or facts.st_uid != os.getuid() or facts.st_mode & (stat.S_IRGRP | stat.S_IROTH):
        raise LaunchError(
            f"the key {path} is empty, or is not private to you. "
            f"Delete it, or give every host the same {SECRET_VARIABLE}."
        )
    return key


def proof(secret: str, nonce: object) -> str:
    return hmac.new(os.fsencode(secret), ascii(nonce).encode(), "sha256").hexdigest()


def is_proved(given: object, secret: str, nonce: str) -> bool:
    return hmac.compare_digest(ascii(given), ascii(proof(secret, nonce)))
