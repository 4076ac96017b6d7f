"""Notice a job whose Python will not be the one that is meant, or will be gone."""

import os
import re
import sys

from ddplaunch.base.errors import say

_ACTIVATES = re.compile(
    r"""(?mx) ^[^\#\n]*? (?:
        (?:\bsource|(?<!\S)\.) \s+ ["']? (?P<folder> [^\n;&|]*?) bin/activate\b
      | (?:\b(?:conda|mamba|micromamba|pyenv|source|env) \s+ activate | \bworkon)\b
        [ \t]* ["']? (?P<name> [^\s"';&|]*)
      | \b(?:pixi \s+ shell-hook | pyenv \s+ shell | uv \s+ (?:sync|venv))\b
      | \b(?:module \s+ (?:load|add) | ml | spack \s+ load) \s
        [^\#\n;&|]*? (?i: python | conda | torch | forge )
    ) .*"""
)
FIX = "To use that environment, add `--python python`; to keep this one, `--python {}`."


def warn_of_default(setup: str) -> None:
    """Warn if the setup activates another Python than this one, or uv is about to delete it."""
    found = list(_ACTIVATES.finditer(setup))
    if found and not _is_this_environment(found[-1]["folder"] or found[-1]["name"] or ""):
        say(
            f"warning: setup runs `{found[-1][0].strip()}`, but the job's Python stays "
            f"{sys.executable}. {FIX.format(sys.executable)}"
        )
    if re.search(r"/builds-v\d+/\.tmp", sys.executable):
        say(
            f"warning: uv deletes {sys.executable} when this command ends, so the job will not "
            "find it. Drop --with and --isolated, or name a lasting one with --python."
        )


def _is_this_environment(name: str) -> bool:
    path = os.path.realpath(os.path.expandvars(os.path.expanduser(name)))
    return name == os.path.basename(sys.prefix) or path == os.path.realpath(sys.prefix)
