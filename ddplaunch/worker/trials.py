"""Import the script's packages, and take back each import that a rank could tell from its own.

An import cannot be undone. So a copy of the process waits during each, and if the import has
spoiled this one, this one ends and the copy goes on as the preloader.
"""

import contextlib
import os
import signal
import sys
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping
from typing import IO, NoReturn

from ddplaunch import processes, wire
from ddplaunch.detect.imports import Import, Left
from ddplaunch.preloading import Preload, Preloaded
from ddplaunch.worker.loaded import is_loaded
from ddplaunch.worker.observer import Observer
from ddplaunch.worker.verdict import Verdict


def _execute(wanted: Import) -> None:
    """From the script's own line, which a warning may name."""
    members = ", ".join(wanted.members)
    text = f"from {wanted.module} import {members}" if members else f"import {wanted.module}"
    code = compile("\n" * (wanted.line - 1) + text, wanted.path, "exec")
    exec(code, {"__name__": wanted.importer, "__file__": wanted.path})


@contextlib.contextmanager
def _captured_streams() -> Iterator[list[IO[bytes]]]:
    """Files in place of the three streams. Input has a line, so that reading it shows."""
    chosen = tempfile.tempdir
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in range(3)]
        tempfile.tempdir = chosen
        os.pwrite(files[0].fileno(), b"\n", 0)
        for stream, file in enumerate(files):
            original = os.dup(stream)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, stream)
            os.dup2(file.fileno(), stream)
        yield list(files)


class Trials:
    def __init__(self, order: Preload) -> None:
        self._order = order
        self._observer = Observer(order, self._give_up)
        self.fork = self._observer.fork
        self._pids = [os.getpid()]
        self._printed: list[tuple[int, bytes]] = []
        self._copies: list[int] = []
        self._to_copy = -1

    def run(self) -> Preloaded:
        """It may return in another process than the one that called it."""
        loaded, left = [], []
        pending, tried = deque(self._order.imports), set()
        while pending:
            wanted = pending.popleft()
            verdict = None if is_loaded(wanted) else self._try(wanted)
            if verdict:
                self._observer.learn(verdict)
                rest = [name for name in verdict.innocent if name not in tried]
                tried.update(rest)
                part = wanted._replace(members=(), certain=False)
                pending.extendleft(part._replace(module=name) for name in reversed(rest))
            if not verdict:
                loaded.append(wanted.module if wanted.certain else wanted.module.partition(".")[0])
            elif wanted.certain:
                left.append(Left(wanted.module, verdict.why))
        self._observer.close()
        for copy in self._copies:
            os.waitpid(copy, 0)
        return Preloaded(self._pids, loaded, left, None)

    def is_outdated(self, variables: Mapping[str, str]) -> bool:
        """Whether a rank with these variables would now import something else."""
        read = self._observer.variables_read & variables.keys()
        differ = any(os.environ.get(name) != variables[name] for name in read)
        return differ or self._observer.files.have_changed()

    def hand_to_rank(self) -> None:
        """In a forked rank, once it has its variables and its streams."""
        self._observer.renewals.renew()
        for stream, data in self._printed:
            with open(stream, "wb", closefd=False) as output:
                output.write(data)

    def _try(self, wanted: Import) -> Verdict | None:
        """Returns None in this process, or a verdict in its copy."""
        reader, self._to_copy = os.pipe()
        if (copy := self.fork()) == 0:
            os.close(self._to_copy)
            return self._stand_by(reader)
        os.close(reader)
        self._copies.append(copy)
        known = len(sys.modules)
        with _captured_streams() as files:
            verdict = self._observer.observe(wanted, lambda: _execute(wanted))
            outputs = [(n, os.pread(n, os.fstat(n).st_size, 0)) for n in (1, 2)]
            has_read = files[0].tell() > 0
        # With nothing imported, the script's own statement will print it again.
        printed = [each for each in outputs if each[1] and len(sys.modules) > known]
        if verdict:
            self._give_up(verdict)
        if has_read or (printed and not wanted.certain):
            self._give_up(Verdict("it reads standard input" if has_read else "it prints"))
        self._printed += printed
        os.kill(copy, signal.SIGKILL)
        os.close(self._to_copy)
        return None

    def _stand_by(self, reader: int) -> Verdict:
        with open(reader, "rb") as pipe:
            line = pipe.readline()
        self._pids.append(os.getpid())
        self._copies.clear()
        processes.adopt_orphans()
        verdict: Verdict = wire.decode(line) if line else Verdict("its import ends the process")
        return verdict

    def _give_up(self, verdict: Verdict) -> NoReturn:
        try:
            with open(self._to_copy, "wb") as pipe:
                pipe.write(wire.encode(verdict))
            for killed in self._copies[:-1]:
                os.waitpid(killed, 0)
        finally:
            os._exit(0)
