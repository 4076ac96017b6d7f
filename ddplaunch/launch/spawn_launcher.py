"""This module launches for spawn(). It owns the temporary folder, as its caller may be killed."""

from ddplaunch.base.own_path import drop_working_directory

if __name__ == "__main__":
    drop_working_directory()

import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from ddplaunch.base import calls
from ddplaunch.base.errors import LaunchError, RankError, error_of_status
from ddplaunch.base.options import OPTIONS, read_options
from ddplaunch.base.processes import RELAYED_SIGNALS, end_descendants
from ddplaunch.detect.entry import Entry
from ddplaunch.launch.main import launch
from ddplaunch.report.result import Observer

_GRACE_S = 2


def main(exchange_descriptor: str, *flags: str) -> None:
    """Read the call from the file, and replace it with the ranks' results or with an error."""
    signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED_SIGNALS)  # They wait for the agent's handlers.
    threading.Thread(target=_stop_with_caller, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(int(exchange_descriptor), False)
    with (
        open(int(exchange_descriptor), "r+b") as exchange_file,
        tempfile.TemporaryDirectory(prefix="ddplaunch-spawn-") as folder,
    ):
        Path(folder, "call").write_bytes(exchange_file.read())
        answer: list[bytes] | Exception
        try:
            answer = _launch(Path(folder), flags)
        except (LaunchError, RankError) as error:
            answer = error
        exchange_file.seek(0)
        pickle.dump(answer, exchange_file)


def _stop_with_caller(callers_pipe: int) -> None:
    os.read(callers_pipe, 1)
    os.kill(os.getpid(), signal.SIGINT)
    kill_at = time.monotonic() + _GRACE_S
    end_descendants(os.getpid(), may_live=lambda pid: time.monotonic() < kill_at)


def _launch(folder: Path, flags: Sequence[str]) -> list[bytes]:
    given = {"standalone": "1", "quiet": "1", "init": "always"}
    given |= {name: text for name, _, text in (flag[2:].partition("=") for flag in flags)}
    entry = Entry("module", calls.RUNNER, arguments=[str(folder)])
    env = dict(os.environ)
    arguments = [f"--{name}={text}" for name, text in given.items() if OPTIONS[name].metavar]
    arguments += ["--standalone", "--quiet", "-m", entry.target, *entry.arguments]
    result = launch(read_options(given, env), given, entry, arguments, env, Observer())
    if result.error:
        raise error_of_status(result.status, result.error)
    if not result.attempts:
        raise LaunchError("spawn started no rank. See the output above.")
    if failure := result.failure:
        trace = failure.trace.text if failure.trace else ""
        raise RankError.of(failure.summary, trace, min(failure.ranks, default=None), result.status)
    return calls.results(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
