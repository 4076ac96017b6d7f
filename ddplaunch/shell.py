"""In a batch script or an salloc shell: run srun, pass signals in, and keep the report for last."""

import contextlib
import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Mapping

from ddplaunch import long_lines
from ddplaunch.agent.rank_exit import signal_name
from ddplaunch.console import Console
from ddplaunch.errors import LaunchError
from ddplaunch.finish import conclude
from ddplaunch.options import Options
from ddplaunch.plan.environment import SECRET_VARIABLE
from ddplaunch.processes import RELAYED_SIGNALS, WARNING_SIGNALS, die_with_parent
from ddplaunch.runs.result import RunResult
from ddplaunch.schedulers.slurm import commands
from ddplaunch.schedulers.slurm.env import Job
from ddplaunch.schedulers.slurm.srun_line import Step

_STRAGGLER_S = 6  # after the outcome; srun would wait for a lost node until Slurm gives it up
_TICK_S = 0.25
# Every agent exits with the job's status, so these lines would blame each node in turn.
_SRUN_BLAME = re.compile(rb"(?m)^srun: error: \S+: tasks? [\d,-]+: Exited with exit code \d+\n")
_NO_BINDING = b"srun: cluster configuration lacks support for cpu binding\n"  # we asked for none
_DIVERTS_OUTPUT = re.compile(r"-[oe].*|--(output|error)(=.*)?")


def run_step(step: Step, job: Job, options: Options, env: Mapping[str, str]) -> int:
    mark = os.urandom(4).hex()
    step_env = {SECRET_VARIABLE: os.urandom(32).hex(), **step.env}
    if not any(map(_DIVERTS_OUTPUT.fullmatch, options.srun_args)):
        step_env[long_lines.FRAMES_VARIABLE] = mark
    console = Console()
    outcome = _Srun(step, step_env, job, console, mark).run()
    return conclude(outcome, console, job, options, env)


def _prepare_srun() -> None:
    die_with_parent(signal.SIGTERM)  # on which srun kills its tasks
    signal.pthread_sigmask(signal.SIG_UNBLOCK, RELAYED_SIGNALS)


class _Srun:
    def __init__(
        self, step: Step, env: Mapping[str, str], job: Job, console: Console, mark: str
    ) -> None:
        self._env, self._job, self._console = env, job, console
        self._process = subprocess.Popen(
            step.srun,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=_prepare_srun,
        )
        assert self._process.stdout and self._process.stderr
        self._streams = {self._process.stdout.fileno(): 1, self._process.stderr.fileno(): 2}
        self._unpackers = {stream: long_lines.Unpacker(mark) for stream in (1, 2)}
        self._held = {1: b"", 2: b""}
        self._outcomes: dict[int, RunResult] = {}
        self._blame: list[bytes] = []  # shown only if no agent has a better story
        self._deadline = float("inf")
        self._agents_listen = long_lines.FRAMES_VARIABLE not in env
        self._pending: list[int] = []

    def run(self) -> RunResult:
        for number in RELAYED_SIGNALS:
            signal.signal(number, lambda number, _: self._pending.append(number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, RELAYED_SIGNALS)
        while self._streams:
            for descriptor in select.select(list(self._streams), [], [], _TICK_S)[0]:
                self._read(descriptor)
                self._deadline = (
                    time.monotonic() + _STRAGGLER_S if self._outcomes else self._deadline
                )
            self._pending[:] = [n for n in list(self._pending) if not self._relay(n)]
            if time.monotonic() > self._deadline:
                self._end_srun()
                break
        code = self._process.wait()
        if self._outcomes:
            return self._outcomes[min(self._outcomes)]
        status = code if code >= 0 else 128 - code
        if status == 0 or long_lines.FRAMES_VARIABLE not in self._env:
            return RunResult(status)
        how = f"by {signal_name(status - 128)}" if status > 128 else f"with status {status}"
        blame = "".join(line.decode(errors="replace") for line in self._blame)
        return RunResult(status, f"{blame}ddplaunch: failed: the step ended {how}; see above.")

    def _end_srun(self) -> None:
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._process.kill()

    def _read(self, descriptor: int) -> None:
        stream, data = self._streams[descriptor], os.read(descriptor, 1 << 16)
        held = self._held[stream] + data
        end = held.rfind(b"\n") + 1 if data else len(held)
        self._held[stream] = held[end:]
        if not data:
            del self._streams[descriptor]
        for node, piece in self._unpackers[stream].feed(held[:end]):
            if isinstance(piece, RunResult):
                self._outcomes[node or 0] = piece
            elif not piece:
                self._agents_listen = True
            else:
                if stream == 2 and b"srun: " in piece:
                    self._blame += _SRUN_BLAME.findall(piece)
                    piece = _SRUN_BLAME.sub(b"", piece).replace(_NO_BINDING, b"")
                with contextlib.suppress(OSError):
                    self._console.write(stream, piece, writer=node)

    def _relay(self, number: int) -> bool:
        """False if it must be tried again later."""
        if number in WARNING_SIGNALS:
            if self._agents_listen:  # before that, it would kill them
                self._process.send_signal(number)
            return self._agents_listen
        # srun itself would answer TERM by killing its tasks, so Slurm delivers it.
        steps = commands.show("step", self._job.id, self._env)
        ours = f":{self._process.pid}"
        ids = [step["StepId"] for step in steps if step.get("SrunHost:Pid", "").endswith(ours)]
        if not ids and not self._agents_listen:
            self._process.terminate()
        with contextlib.suppress(LaunchError):  # refused if the job is ending, and has got it
            if ids:
                commands.call(["scancel", f"--signal={number}", *ids], self._env)
        return True
