"""Run one `fit()` of Lightning so that it can be resumed exactly.

A save is made just before a batch is fetched, or during a validation, which is then done again.
Lightning's own rules for a restart skip or repeat steps, so they are turned off once it has loaded.
"""

import contextlib
import inspect
import signal
import time
import warnings
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from ddplaunch.base.processes import WARNING_SIGNALS
from ddplaunch.rank.api import peers, world
from ddplaunch.rank.frameworks import versions
from ddplaunch.rank.hooks import signal_handlers
from ddplaunch.rank.hooks.framework_calls import replaced
from ddplaunch.rank.resume import call as calls
from ddplaunch.rank.resume import randomness
from ddplaunch.rank.resume.loader_place import Place
from ddplaunch.rank.saves import ownership

# After each of the script's own saves we make one too, if that costs under this share of the time.
_SAVING_SHARE = 0.05
_fitting: list[Any] = []


def fit(package: str, original: Callable[..., Any], arguments: inspect.BoundArguments) -> Any:
    trainer, lightning = arguments.args[0], import_module(package)
    loops = import_module(f"{package}.loops.fit_loop")
    environment = trainer._accelerator_connector.cluster_environment
    is_ours = (
        trainer.world_size == world.current().config.world_size
        and getattr(environment, "auto_requeue", True)
        and "://" not in str(trainer.default_root_dir)
        and not trainer.fast_dev_run
        and not _fitting
        and type(trainer.strategy.launcher).__name__ != "_MultiProcessingLauncher"
    )
    has_names = hasattr(loops, "_select_data_fetcher") and hasattr(trainer.fit_loop, "setup_data")
    if not is_ours or (numbers := calls.signals_to_save_on()) is None:
        return original(*arguments.args, **arguments.kwargs)
    if not versions.can_resume("Lightning", lightning.__version__, "2", has_names):
        return original(*arguments.args, **arguments.kwargs)
    if numbers and (chosen := getattr(environment, "requeue_signal", None)):
        numbers = list({*numbers, chosen})
    with contextlib.ExitStack() as stack:
        _fitting.append(trainer)
        stack.callback(_fitting.clear)
        call = calls.Call(Path(trainer.default_root_dir), numbers)
        stack.callback(call.close)
        run = _Fit(trainer, call, stack)
        run.choose_checkpoint(arguments)
        run.wrap(loops, lightning.Callback)
        return original(*arguments.args, **arguments.kwargs)


class _ThroughPlaces:
    """A CombinedLoader whose iterators read through places. The script still sees its loaders."""

    def __init__(self, combined: Any, places: list[Place]) -> None:
        self._combined, self._places, self.reset = combined, places, combined.reset

    def __len__(self) -> int:
        return len(self._combined)

    def __iter__(self) -> Any:
        with replaced(self._combined, _flattened=self._places):
            return iter(self._combined)


class _Fit:
    def __init__(self, trainer: Any, call: calls.Call, stack: contextlib.ExitStack) -> None:
        self._trainer, self._call, self._stack = trainer, call, stack
        self._loop, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._saved = call.newest()
        self._places: list[Place] = []
        self._step: int | None = None  # at the last look; None until training begins
        self._before_validation: calls.Before | None = None
        self._extra_steps, self._validates_again = 0, False
        self._is_saving, self._next_copy_at = False, 0.0
        self._scripts_step: int | None = None  # of its own save, if no batch has come since
        self._is_scripts_choice = False
        self._on_term = signal.getsignal(signal.SIGTERM)
        self._handles_term = signal_handlers.script_handles(signal.SIGTERM)

    def choose_checkpoint(self, arguments: inspect.BoundArguments) -> None:
        given, first = arguments.arguments, self._call.facts.get("began_from", False)
        if self._call.facts.get("script_is_ahead") and given.get("ckpt_path"):
            self._saved, self._is_scripts_choice = None, True
        elif self._saved:
            self._call.say_resumed(self._saved)
            given["ckpt_path"] = self._saved["files"]
            if "weights_only" in arguments.signature.parameters:
                given["weights_only"] = False  # This run wrote the file.
            self._stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended")
        elif first is None and "step" not in self._call.facts:
            given["ckpt_path"] = None  # What it would find now is this run's own, and not exact.

    def wrap(self, loops: Any, callback_kind: Any) -> None:
        select, advance, validate = (
            loops._select_data_fetcher,
            self._epoch.advance,
            self._epoch.val_loop.run,
        )
        for owner, name, method in (
            (loops, "_select_data_fetcher", lambda *given: self._followed(select(*given))),
            (self._epoch, "advance", lambda fetcher: self._advance(advance, fetcher)),
            (self._epoch.val_loop, "run", lambda: self._validate(validate)),
        ):
            self._stack.enter_context(replaced(owner, **{name: method}))
        hooks = {
            name: lambda _, *given, name=name: getattr(self, name)(*given[2:])
            for name in dir(self)
            if name.startswith("on_")
        }
        # A model that is saved whole holds its trainer's callbacks.
        callback = type(
            "Resume", (callback_kind,), hooks | {"__reduce__": lambda _: (callback_kind, ())}
        )()
        self._trainer.callbacks.append(callback)
        self._stack.callback(self._remove, callback)
        self._stack.callback(self._note_scripts_save)

    def _note_scripts_save(self) -> None:
        """Let a script that stops after a save of its own go on from there, if it asks to."""
        if self._scripts_step is not None:
            self._call.note(script_is_ahead=True, scripts_step=self._scripts_step)

    def _remove(self, callback: Any) -> None:
        self._trainer.callbacks[:] = [c for c in self._trainer.callbacks if c is not callback]

    def _followed(self, fetcher: Any) -> Any:
        """Have the fetcher of the training data read through places."""
        set_up = fetcher.setup

        def setup(combined: Any) -> None:
            del fetcher.setup
            for place in self._places:
                place.close()
            self._places = list(map(self._call.follow, combined.flattened))
            set_up(_ThroughPlaces(combined, self._places))

        fetcher.setup = setup
        return fetcher

    # Lightning calls these methods.

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._call.is_main:
            ownership.announce(checkpoint.get("ddplaunch"), self._trainer.ckpt_path)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["ddplaunch"] = ownership.signature(self._trainer.global_step)
        if self._is_saving or not self._call.is_main:
            return
        self._scripts_step = self._trainer.global_step
        if any(map(signal_handlers.script_handles, WARNING_SIGNALS)) or self._handles_term:
            self._note_scripts_save()
        # That save is not exact, but a crash must not cost more than it would without us.
        if time.monotonic() > self._next_copy_at:
            self._call.save_soon()

    def on_fit_start(self) -> None:
        if "began_from" not in self._call.facts:
            self._call.note(began_from=self._trainer.ckpt_path and str(self._trainer.ckpt_path))
        if self._saved and self._saved["validates"] and self._epoch.max_steps > 0:
            self._extra_steps = 1  # Otherwise it would skip the validation after its last step.
            self._epoch.max_steps += 1

    def on_sanity_check_start(self) -> None:
        """Take back TERM, on which Lightning would end the run unsaved."""
        handler = signal.getsignal(signal.SIGTERM)
        if (
            signal_handlers.is_listening(self._on_term)
            and type(handler).__name__ == "_HandlersCompose"
        ):
            signal_handlers.restore(signal.SIGTERM, self._on_term)

    def on_train_start(self) -> None:
        self.on_sanity_check_start()
        self._step = self._trainer.global_step
        if not (saved := self._saved):
            if not self._is_scripts_choice:
                self._call.require_no_step_back(self._step)
            return
        self._call.restore_buckets(saved, {"model": self._trainer.strategy.model})
        self._trainer.callback_metrics.update(saved["metrics"])
        # Persistent workers draw their seed only when they start, which they had.
        for loader, had_workers in zip(
            self._validation_loaders(), saved["has_workers"], strict=False
        ):
            if had_workers:
                iter(loader)

    def on_validation_batch_start(self, *_: object, **__: object) -> None:
        if not self._before_validation or self._call.verdict(can_save=False) != "stop":
            return
        before, self._before_validation = self._before_validation, None
        # A callback may have swapped in averaged weights. The save then waits for the next step.
        is_same = before.weights == calls.fingerprint(self._trainer.lightning_module)
        if all(peers.find().gather("validation", is_same)):
            self._save(before)
            self._leave()

    # These methods stand around Lightning's own.

    def _validate(self, validate: Callable[[], Any]) -> Any:
        is_at_step = self._trainer.global_step != self._step or self._validates_again
        if self._step is not None and is_at_step and not self._trainer.sanity_checking:
            lengths = peers.find().gather("validation", str(self._epoch.val_loop.max_batches))
            # The ranks can only stop at the same batch if they all come to it.
            if len(set(lengths)) == 1 and "inf" not in lengths[0]:
                weights = calls.fingerprint(self._trainer.lightning_module)
                self._before_validation = calls.Before(randomness.take(), weights, self._workers())
        try:
            return validate()
        finally:
            self._before_validation, self._validates_again = None, False

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        if self._step is None:  # A tuner is trying the loop.
            return advance(fetcher)
        self._scripts_step = None
        if saved := self._saved:
            self._saved = None
            self._take_up(saved, fetcher)
            if saved["validates"]:
                return None
        elif self._step != self._trainer.global_step:  # No gradients are waiting now.
            self._step = self._trainer.global_step
            if verdict := self._call.verdict():
                self._save()
                if verdict == "stop":
                    self._leave()
        return advance(fetcher)

    def _take_up(self, saved: calls.State, fetcher: Any) -> None:
        for loop in (self._loop, self._epoch, self._epoch.val_loop):
            loop._restarting = False
            getattr(loop, "on_iteration_done", lambda: None)()
        self._epoch.max_steps -= self._extra_steps
        self._validates_again = saved["validates"]
        for place, state in zip(self._places, saved["places"], strict=False):
            place.go_to(state)
        iter(fetcher)
        fetcher.fetched += self._epoch.batch_progress.current.ready
        fetcher.done = self._epoch.batch_progress.is_last_batch
        if saved["random"]:
            randomness.restore(saved["random"])

    def _validation_loaders(self) -> list[Any]:
        combined = self._epoch.val_loop._combined_loader
        return [each for each in getattr(combined, "flattened", ()) if isinstance(each, DataLoader)]

    def _workers(self) -> list[bool]:
        return [each._iterator is not None for each in self._validation_loaders()]

    def _save(self, before: calls.Before | None = None) -> None:
        """Save. In a validation, `before` has the state from its start."""
        trainer, began = self._trainer, time.monotonic()
        has_unused = bool(getattr(self._loop._data_fetcher, "batches", None))
        path = self._call.new_folder() / "lightning.ckpt"
        state = {
            "validates": before is not None,
            "places": [place.state(has_unused) for place in self._places],
            "metrics": dict(trainer.callback_metrics),
            "has_workers": before.workers if before else self._workers(),
        }
        self._is_saving = True
        with randomness.left_unchanged():
            trainer.save_checkpoint(path, weights_only=False)
        self._is_saving = False
        models = {"model": trainer.strategy.model}
        self._call.commit(trainer.global_step, state, models, path, before and before.random)
        self._next_copy_at = time.monotonic() + (time.monotonic() - began) / _SAVING_SHARE

    def _leave(self) -> None:
        for logger in self._trainer.loggers:
            logger.finalize("finished")
            # Lightning would finalise it again, as failed.
            self._stack.enter_context(replaced(logger, finalize=lambda status: None))
        self._call.leave(self._trainer.global_step)
