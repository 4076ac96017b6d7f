"""Run the user's entry point in a rank, as `python` would."""

import atexit
import builtins
import json
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

from ddplaunch.detect.entry import Entry
from ddplaunch.errors import UsageError, say
from ddplaunch.processes import worker_command
from ddplaunch.rank import agent_pipe
from ddplaunch.worker import exit_record
from ddplaunch.worker.watch import Watch


class Order(NamedTuple):
    entry: Entry
    group: str  # who starts it: ours, script or none
    expected: str | None  # why the script is expected to start one
    pipes: Sequence[int]  # to the agent, if there is one
    torch_first: bool = False  # set up at once, and not when the script imports torch
    forked: bool = False

    @classmethod
    def from_command(cls, fields: str, arguments: Sequence[str]) -> "Order":
        (kind, target, function), *rest = json.loads(fields)
        return cls(Entry(kind, target, function, arguments), *rest)

    def spawn(self, env: Mapping[str, str]) -> NoReturn:
        """Replace this process with a fresh one that carries out the order."""
        entry = self.entry
        for descriptor in self.pipes:
            os.set_inheritable(descriptor, entry.kind != "program")
        if entry.kind == "program":
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
                signal.signal(number, signal.SIG_DFL)
            command = [entry.target]
        else:
            command = worker_command("rank", json.dumps([entry[:3], *self[1:5]]))
        try:
            os.execvpe(command[0], [*command, *entry.arguments], env)
        except OSError as error:
            say(f"cannot run {command[0]}: {error.strerror}. Check its first line and its mode.")
            os._exit(126)


def run(order: Order) -> None:
    if order.pipes:
        agent_pipe.connect(*order.pipes)
    watch = Watch(order.forked, order.expected)
    atexit.register(_leave, os.getpid())  # first in, so that it runs after the script's handlers
    sys.path.insert(0, order.entry.first_path)
    sys.argv = [order.entry.target, *order.entry.arguments]
    try:
        if order.group != "none" and order.torch_first:
            _set_up(order)
        elif order.group != "none":
            sys.meta_path.insert(0, _AfterTorch(lambda: _set_up(order)))
        watch.start()
        _call(order.entry)
    except BaseException as error:
        status = exit_record.announce(error)
    else:
        status = exit_record.announce(SystemExit())
    watch.finish(succeeded=status == 0)
    sys.exit(status)


def _set_up(order: Order) -> None:
    from ddplaunch.rank import devices, world

    current = world.current()
    if not (order.expected or "").startswith("ddplaunch.init"):  # which may yet choose the CPU
        devices.check(current.config)
    if order.group == "ours":
        try:
            devices.select(current.device)
        except devices.CudaError:
            if order.forked:  # something may have started CUDA before the fork
                order.spawn(os.environ)
            raise
        current.start_group(before_script=True)


def _leave(pid: int) -> None:
    current = getattr(sys.modules.get("ddplaunch.rank.world"), "entered", None)
    if os.getpid() == pid:
        agent_pipe.tell("leaving")
        if current:
            current.call_off_group()
            current.leave()


class _AfterTorch:
    """An import hook, so that the script's variables are in place when torch loads."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        loader: Any = spec and spec.loader
        if loader:
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                sys.meta_path.remove(self)
                execute(module)
                self._callback()

            loader.exec_module = exec_module
        return spec


def _call(entry: Entry) -> None:
    if entry.function:
        _call_function(entry, entry.function)
        return
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__builtins__ = builtins  # type: ignore[attr-defined]
    if entry.kind == "module" or os.path.isdir(entry.target):
        import runpy

        # What `python -m` itself calls; run_module would take __main__ away before atexit.
        run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
        run_as_main(*((entry.target, True) if entry.kind == "module" else ("__main__", False)))
    else:
        if sys.version_info < (3, 15):
            vars(main)["__cached__"] = None
        _execute(entry.target, main)


def _execute(script: str, module: ModuleType) -> None:
    path = module.__file__ = os.path.join(os.getcwd(), script)
    loader = module.__loader__ = SourceFileLoader(module.__name__, path)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))


def _call_function(entry: Entry, name: str) -> None:
    if entry.kind == "module":
        module = import_module(entry.target)
    else:  # under its own name, so that its `if __name__ == "__main__"` stays out
        stem = os.path.splitext(os.path.basename(entry.target))[0]
        module = ModuleType(stem)
        sys.modules.setdefault(stem, module)
        _execute(entry.target, module)
    function = getattr(module, name, None)
    if not callable(function):
        raise UsageError(
            f"{entry.target} has no function {name!r}. Check the name after the colon."
        )
    required = _required_arguments(function)
    if required > 1:
        raise UsageError(
            f"{entry.target}:{name} takes {required} arguments. Let it take the context, or none."
        )
    if required:
        from ddplaunch.rank.context import init

        function(init())
    else:
        function()


def _required_arguments(function: Callable[..., object]) -> int:
    import inspect

    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    # A wrapper that takes *args passes ours on; one such as Hydra's supplies its own.
    if any(each.kind == each.VAR_POSITIONAL for each in parameters):
        parameters = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
