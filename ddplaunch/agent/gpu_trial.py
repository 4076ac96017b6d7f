"""This module tries a spare's GPUs, so that a broken one is known before the spare is needed."""

import asyncio
import subprocess
import sys

from ddplaunch.base.debug import ignoring
from ddplaunch.base.processes import die_with_parent
from ddplaunch.base.threads import in_thread
from ddplaunch.plan.prepare import Setup

_PROGRAM = "ddplaunch.rank.start.try_gpus"
_FAULTY = 3  # its status then


class GpuTrial:
    """A child process uses each GPU once and then ends, so that the spare keeps no context."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._child: subprocess.Popen[str] | None = None
        self._result: asyncio.Future[str] | None = None
        self._is_called_off = False

    async def fault(self) -> str:
        """Return what is wrong with a GPU, or nothing. Only the first call tries them."""
        self._result = self._result or asyncio.ensure_future(self._try_all())
        return await self._result

    def call_off(self) -> None:
        """End the trial, since a GPU may admit only one process."""
        self._is_called_off = True
        if self._child:
            self._child.kill()

    async def _try_all(self) -> str:
        indices: dict[tuple[str, str] | None, set[int]] = {}
        for device in self._setup.local.devices:
            if device.gpu is not None:  # A process can use only one MIG instance.
                indices.setdefault(device.narrowed, set()).update(
                    range(device.pool) or [device.gpu]
                )
        for narrowed, gpus in indices.items():
            if self._is_called_off:
                break
            with ignoring(OSError):
                self._child = subprocess.Popen(
                    [sys.executable, "-m", _PROGRAM, *map(str, sorted(gpus))],
                    env={**self._setup.env, **dict([narrowed] if narrowed else [])},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    text=True,
                    preexec_fn=die_with_parent,
                )
                output, _ = await in_thread(self._child.communicate)
                if self._child.returncode == _FAULTY and output:
                    return output.splitlines()[-1]
        return ""
