"""Run the user's entry point in a rank, as `python` would."""

import inspect
import os
import runpy
import sys
from collections.abc import Callable, Collection
from importlib import import_module
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import ModuleType

import ddplaunch
from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import UsageError
from ddplaunch.comms.preloading import Order
from ddplaunch.detect.entry import Entry
from ddplaunch.rank import agent_pipe
from ddplaunch.rank.hooks import signal_handlers
from ddplaunch.rank.hooks.after_import import after_import
from ddplaunch.rank.hooks.main_module import prepare_main_module
from ddplaunch.rank.hooks.monitor import RankMonitor
from ddplaunch.rank.hooks.teardown import Teardown
from ddplaunch.rank.start import exit_record


def run(order: Order, teardown: Teardown, early: Collection[str] | None) -> None:
    """Run the script. `early` is None in a spawned rank; see `RankMonitor` for its meaning."""
    forked, monitor = early is not None, None
    if not forked:  # Otherwise the preloader has, for the packages that it imported.
        prepare_main_module(order.entry)
    if order.descriptors:
        dumps = agent_pipe.connect(order.descriptors)
        if order.watch:
            signal_handlers.dump_stacks_to(dumps)
    if order.watch:
        monitor = RankMonitor(order, early or ())
        teardown.add(monitor.stop)

    def on_torch() -> None:
        from ddplaunch.rank.start.set_up import set_up  # It imports torch.

        set_up(order, monitor, teardown)

    try:
        # In a spawned rank this waits for the script's import, and so for its variables.
        after_import("torch", on_torch)
        try:
            _call(order.entry)
        finally:
            for step in teardown.at_scripts_end:
                step()
    except BaseException as error:
        _name_gpu(error)
        status = exit_record.announce(error)
    else:
        status = exit_record.announce(SystemExit())
    if monitor:
        monitor.script_ended(succeeded=status == 0)
    sys.exit(status)


def _name_gpu(error: BaseException) -> None:
    """Tell the agent which GPU was in use, in case `error` turns out to be that GPU's fault."""
    if "ddplaunch.rank.start.set_up" in sys.modules:
        from ddplaunch.rank.api import devices, world  # They import torch.

        with ignoring(Exception):
            if world.entered and world.entered.config.gpu is not None:
                agent_pipe.tell(devices.describe_use(world.entered.config, error))


def _call(entry: Entry) -> None:
    if entry.function:
        _call_function(entry, entry.function)
        return
    main = sys.modules["__main__"]
    if entry.kind == "module" or entry.is_folder:
        # What `python -m` itself calls; run_module would take __main__ away before atexit.
        run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
        run_as_main(*((entry.target, True) if entry.kind == "module" else ("__main__", False)))
    else:
        if sys.version_info < (3, 15):
            vars(main)["__cached__"] = None
        _execute(entry.target, main)


def _execute(script: str, module: ModuleType) -> None:
    path = module.__file__ = os.path.join(os.getcwd(), script)
    kind = SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader
    loader = module.__loader__ = kind(module.__name__, path)
    if isinstance(loader, SourceFileLoader):  # Its get_code would write a file of bytecode.
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))
    else:
        exec(loader.get_code(module.__name__) or "", vars(module))


def _call_function(entry: Entry, name: str) -> None:
    if entry.kind == "module":
        module = import_module(entry.target)
    else:  # It runs under its own name, so that its `if __name__ == "__main__"` stays out.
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
        function(ddplaunch.init())
    else:
        function()


def _required_arguments(function: Callable[..., object]) -> int:
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    # A wrapper that takes *args passes ours on; one such as Hydra's supplies its own.
    if any(each.kind == each.VAR_POSITIONAL for each in parameters):
        parameters = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
