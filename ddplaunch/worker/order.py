"""What a rank's process is to do, and how that reaches a fresh interpreter."""

import os
import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from ddplaunch import wire
from ddplaunch.errors import say
from ddplaunch.preloading import RunScript
from ddplaunch.processes import worker_command


@wire.record
class Order(NamedTuple):
    script: RunScript
    pipes: Sequence[int] = ()  # if there is an agent: from it, to it, and for dumps
    torch_first: bool = False  # set up at once, and not when the script imports torch
    forked: bool = False

    @classmethod
    def from_command(cls, encoded: str, arguments: Sequence[str]) -> "Order":
        order: Order = wire.decode(encoded)
        return order._with_arguments(arguments)

    def _with_arguments(self, arguments: Sequence[str]) -> "Order":
        entry = self.script.entry._replace(arguments=arguments)
        return self._replace(script=self.script._replace(entry=entry))

    def spawn(self, env: Mapping[str, str]) -> NoReturn:
        """Replace this process with a fresh one that carries out the order."""
        entry = self.script.entry
        for descriptor in self.pipes:
            os.set_inheritable(descriptor, entry.kind != "program")
        if entry.kind == "program":
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
                signal.signal(number, signal.SIG_DFL)
            command = [entry.target]
        else:
            encoded = wire.encode(self._with_arguments(())._replace(forked=False))
            command = worker_command("rank", encoded.decode().rstrip())
        try:
            os.execvpe(command[0], [*command, *entry.arguments], env)
        except OSError as error:
            say(f"cannot run {command[0]}: {error.strerror}. Check its first line and its mode.")
            os._exit(126)
