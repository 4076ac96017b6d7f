"""Run real commands, wait for events in their output, and check that nothing outlives them."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "tests" / "scripts"
EXAMPLES = ROOT / "examples"
DEADLINE_S = 300
# A run of over a minute ends with this line, and on a busy machine any run may take so long.
USAGE_LINE = re.compile(r"(?m)^ddplaunch: .* on a node, and [\d.]+ CPUs for a rank.*\n")
UNTIL_GO = "until [ -e go ]; do sleep 0.05; done"  # a shell waits for the test to write this file
MARK = "TEST_PROCESS_MARK"

_LAUNCH_VARIABLES = ("SLURM", "SBATCH_", "DDPLAUNCH_", "MASTER_", "PET_", "TORCHELASTIC_", "OMP_")


class Result(NamedTuple):
    status: int
    out: str
    err: str


def clean_env(**extra):
    """This environment with no launcher's variables and no GPU, and our Python first on PATH."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(_LAUNCH_VARIABLES)}
    for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED"):
        env.pop(name, None)
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    env["CUDA_VISIBLE_DEVICES"] = ""
    return {k: str(v) for k, v in {**env, **extra}.items() if v is not None}


def wait_until(condition, what, deadline_s=DEADLINE_S):
    """Return the first true value of `condition()`. `what` may be a function, for late detail."""
    deadline = time.monotonic() + deadline_s
    while True:
        asked_at = time.monotonic()
        if value := condition():
            return value
        assert time.monotonic() < deadline, f"gave up on {what() if callable(what) else what}"
        # A condition that starts processes, such as Slurm's commands, must not starve the tests.
        time.sleep(min(max(0.05, 20 * (time.monotonic() - asked_at)), 0.5))


def marked(mark):
    """The live processes that descend from a command, wherever they were reparented."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(MARK) == mark and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def assert_none_left(mark):
    wait_until(lambda: not marked(mark), lambda: f"the end of {marked(mark)}", deadline_s=30)


class Running:
    """A command in the background. A value of None in `env` unsets that variable."""

    started = []  # noqa: RUF012 (conftest ends these after each test)

    def __init__(self, command, env=None, cwd=None, stdin=subprocess.DEVNULL):
        self.mark = uuid.uuid4().hex
        self._out, self._err = (tempfile.TemporaryFile("a+b") for _ in range(2))  # noqa: SIM115
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env=clean_env(**{MARK: self.mark, **(env or {})}),
            cwd=cwd,
            stdin=stdin,
            stdout=self._out,
            stderr=self._err,
            start_new_session=True,
        )
        self.started.append(self)

    @staticmethod
    def _read(file):
        size = os.fstat(file.fileno()).st_size
        return os.pread(file.fileno(), size, 0).decode(errors="surrogateescape")

    @property
    def out(self):
        return self._read(self._out)

    @property
    def whole_err(self):
        return self._read(self._err)

    @property
    def err(self):
        return USAGE_LINE.sub("", self.whole_err)

    def wait_for(self, text, count=1):
        def seen():
            ended = self.process.poll() is not None
            found = (self.out + self.err).count(text) >= count
            assert found or not ended, f"ended without {text!r}:\n{self.out}{self.err}"
            return found

        wait_until(seen, lambda: f"{text!r} in:\n{self.out}{self.err}")

    def wait(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(DEADLINE_S)
        assert self.process.poll() is not None, f"still running:\n{self.out}{self.err}"
        return Result(self.process.returncode, self.out, self.err)

    def finish(self):
        """Wait for the command, and require that it left no process behind."""
        result = self.wait()
        assert_none_left(self.mark)
        return result

    def kill(self):
        if self.process.poll() is None:
            for process in marked(self.mark):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self.process.wait()


def run(*command, **how):
    return Running(command, **how).finish()


def ddplaunch(*arguments, **how):
    return run("ddplaunch", *arguments, **how)


def write(name, text):
    """Write a script into the test's folder, without the test's own indentation."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path.absolute()


def succeeded(result):
    assert result.status == 0, result.out + result.err
    return result
