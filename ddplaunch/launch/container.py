"""The command that runs an agent inside --run-in."""

import sys
from collections.abc import Sequence

from ddplaunch.base.processes import SHELL_VARIABLE

# Slurm signals every process of a step, and a runtime that died of that would take the agent along.
_DEAF = 'trap "" USR1 USR2 TERM INT; exec "$@"'
# Without its variables, each agent would take itself for a whole job.
_INSIDE = f"""\
if [ -z "${SHELL_VARIABLE}" ]; then
  echo "ddplaunch: error: --run-in starts with an empty environment, and so hides the job." \
"Drop --cleanenv, --containall or their like." >&2
  exit 2
fi
command -v ddplaunch >/dev/null && exec ddplaunch "$@"
for python in python3 "$0"; do
  (cd / && "$python" -c "import ddplaunch") 2>/dev/null && exec "$python" -m ddplaunch "$@"
done
echo "ddplaunch: error: on $(uname -n), there is no ddplaunch inside --run-in." \
"Install it in the image, or mount the folders of $0." >&2
exit 2"""


def agent_command(run_in: Sequence[str], arguments: Sequence[str], deaf: bool = False) -> list[str]:
    """The container's own ddplaunch comes first, since that one has the container's torch."""
    if not run_in:
        return [sys.executable, "-m", "ddplaunch", *arguments]
    outside = ["sh", "-c", _DEAF, "sh"] if deaf else []
    return [*outside, *run_in, "sh", "-c", _INSIDE, sys.executable, *arguments]
