"""Run the user's entry point in a rank, as `python` would."""

import builtins
import os
import signal
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import SourceFileLoader
from types import ModuleType

from ddplaunch.detect.entry import Entry, find_module
from ddplaunch.errors import UsageError
from ddplaunch.rank import agent_pipe, warning
from ddplaunch.worker import exit_record
from ddplaunch.worker.after_import import after_import
from ddplaunch.worker.order import Order
from ddplaunch.worker.teardown import Teardown
from ddplaunch.worker.watch import Watch


def run(order: Order, teardown: Teardown) -> None:
    script, entry = order.script, order.script.entry
    if order.pipes:
        agent_pipe.connect(*order.pipes)
    if script.polls_stop:
        warning.hold_term()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    watch = Watch(order)
    teardown.add(watch.stop)
    if not order.forked:  # else the preloader has, for the packages that it imported
        set_scene(entry)
    try:
        if script.group != "none" and order.torch_first:
            _set_up(order, watch, teardown)
        elif script.group != "none":  # so that the script's variables are in place by then
            after_import("torch", lambda: _set_up(order, watch, teardown))
        _call(entry)
    except BaseException as error:
        status = exit_record.announce(error)
    else:
        status = exit_record.announce(SystemExit())
    watch.end_checks(succeeded=status == 0)
    sys.exit(status)


def set_scene(entry: Entry) -> None:
    """Give sys.path, sys.argv and __main__ the values that the script's imports would find."""
    sys.path.insert(0, entry.first_path)
    sys.argv = [entry.target, *entry.arguments]
    if entry.function:
        return
    main = sys.modules["__main__"] = ModuleType("__main__")
    if "__mp_main__" in sys.modules:  # the name under which spawned children know the script
        sys.modules["__mp_main__"] = main
    main.__builtins__ = builtins  # type: ignore[attr-defined]
    if entry.kind == "module":
        specs = find_module(f"{entry.target}.__main__", sys.path)
        if specs and specs[-1].origin:
            main.__file__ = sys.argv[0] = specs[-1].origin
    elif not os.path.isdir(entry.target):
        main.__file__ = os.path.join(os.getcwd(), entry.target)


def _set_up(order: Order, watch: Watch, teardown: Teardown) -> None:
    from ddplaunch.rank import devices, world

    watch.world = current = world.current()
    teardown.add(current.leave)
    teardown.add(current.call_off_group)
    if order.pipes:
        from ddplaunch.rank import loader_workers, progress

        watch.sampler = progress.Sampler(current)
        loader_workers.install()
    if order.pipes and "time-limit" in current.config.requeue_on:
        from ddplaunch.frameworks import transformers

        after_import("transformers.trainer", transformers.install)
    if current.config.debug:
        from ddplaunch.rank.debug import install_checks

        install_checks()
    if not order.script.calls_init:  # which may yet choose the CPU
        devices.check(current.config)
    if order.script.group == "ours":
        try:
            devices.select(current.device)
        except devices.CudaError:
            if order.forked:  # something may have started CUDA before the fork
                order.spawn(os.environ)
            raise
        current.start_group(before_script=True)


def _call(entry: Entry) -> None:
    if entry.function:
        _call_function(entry, entry.function)
        return
    main = sys.modules["__main__"]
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
