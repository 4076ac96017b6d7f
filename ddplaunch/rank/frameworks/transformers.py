"""Run each `train()` of transformers' Trainer, or of one built on it, so that it resumes exactly.

The Trainer's own checkpoints count as saves. One more is made just before a batch is fetched, or
during an evaluation, which is then done again.
"""

import contextlib
import copy
import inspect
import json
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import say
from ddplaunch.rank.api import peers, world
from ddplaunch.rank.frameworks import versions
from ddplaunch.rank.hooks import framework_calls
from ddplaunch.rank.hooks.framework_calls import replaced
from ddplaunch.rank.resume import call as calls
from ddplaunch.rank.resume import randomness
from ddplaunch.rank.resume.loader_place import Place
from ddplaunch.rank.saves import ownership

_INNER = (
    "get_batch_samples", "_evaluate", "_maybe_log_save_evaluate", "_save_checkpoint",
    "_get_output_dir", "_load_rng_state", "_init_training_state",
)  # fmt: skip
_SIGNATURE = "ddplaunch.json"
_ARGUMENT = "resume_from_checkpoint"


def install() -> None:
    if kind := getattr(sys.modules["transformers.trainer"], "Trainer", None):
        framework_calls.wrap_method(kind, "train", _train)


def _train(original: Callable[..., Any], arguments: inspect.BoundArguments) -> Any:
    trainer, current = arguments.args[0], world.current()
    is_ours = (
        current.is_this_process()
        and trainer.args.world_size == current.config.world_size
        and arguments.arguments.get("trial") is None
    )
    if not is_ours:
        return original(*arguments.args, **arguments.kwargs)
    numbers, folder = calls.signals_to_save_on(), Path(trainer.args.output_dir)
    if trainer.args.save_strategy != "no" and (numbers is not None or ownership.is_in_job()):
        calls.from_rank_0(lambda: _claim(folder))
    version = sys.modules["transformers"].__version__
    has_names = all(hasattr(trainer, name) for name in _INNER)
    if numbers is None or not versions.can_resume("transformers", version, "5", has_names):
        return original(*arguments.args, **arguments.kwargs)
    with contextlib.ExitStack() as stack:
        call = calls.Call(folder, numbers)
        stack.callback(call.close)
        run = _Train(trainer, call, stack, arguments.arguments.get("ignore_keys_for_eval"))
        arguments.arguments[_ARGUMENT] = run.choose_checkpoint(arguments.arguments.get(_ARGUMENT))
        run.wrap()
        return original(*arguments.args, **arguments.kwargs)


def _claim(folder: Path) -> None:
    with ignoring(OSError):  # The Trainer will say so, when it comes to save there.
        ownership.claim(folder)


def _checkpoints(folder: Path) -> list[Path]:
    """List the Trainer's checkpoints in a folder, the newest first."""
    found = [each for each in folder.glob("*") if re.fullmatch(r"checkpoint-\d+", each.name)]
    return sorted(found, key=lambda each: -int(each.name.partition("-")[2]))


def _json_in(checkpoint: Path, name: str) -> Any:
    with ignoring(OSError, ValueError):
        return json.loads((checkpoint / name).read_text())
    return None


def _whole(given: Any, output: Path, after_step: int) -> Any:
    """Return what the script asks to resume from, or what came before it if that is torn.

    Return None if that is no further than `after_step`, at which the run has a save of its own.
    """
    if not given:
        return None
    asked = next(iter(_checkpoints(output)), None) if given is True else Path(given)
    if asked is None or asked not in (candidates := _checkpoints(asked.parent)):
        return None if after_step else given if given is True else str(given)
    for each in candidates[candidates.index(asked) :]:
        if int(each.name.partition("-")[2]) <= after_step:
            break
        if _json_in(each, "trainer_state.json"):  # The Trainer writes this file last.
            ownership.announce(_json_in(each, _SIGNATURE), each)
            return str(each)
        if asked.parent.resolve() != output.resolve():
            return None if after_step else str(given)  # The Trainer will say what it lacks.
        say(f"warning: {each} is not whole, so an earlier checkpoint is looked for")
    return None


class _Train:
    def __init__(
        self, trainer: Any, call: calls.Call, stack: contextlib.ExitStack, ignored_keys: Any
    ) -> None:
        self._trainer, self._call, self._stack = trainer, call, stack
        self._ignored_keys = ignored_keys
        self._saved = call.newest()
        self._place: Place | None = None
        self._random: randomness.State | None = None  # to restore before the next fetch
        self._step = self._used = 0  # the step at the last look, and this epoch's used batches
        self._per_batch = 1  # fetches from the loader
        self._stream: Any = None  # accelerate's loader, if we follow it and it has no length
        self._before_evaluation: calls.Before | None = None

    def choose_checkpoint(self, given: Any) -> Any:
        output, step = (
            Path(self._trainer.args.output_dir),
            self._saved["step"] if self._saved else 0,
        )
        # A script that saves in a signal handler of its own may have come further than we know.
        if chosen := calls.from_rank_0(lambda: _whole(given, output, step)):
            self._saved = None
        return self._saved["files"] if self._saved else chosen

    def wrap(self) -> None:
        trainer = self._trainer
        fetch, evaluate = trainer.get_batch_samples, trainer._evaluate
        self._stack.enter_context(
            replaced(
                trainer,
                get_batch_samples=lambda *given: self._fetch(fetch, *given),
                _evaluate=lambda *given, **named: self._evaluate(lambda: evaluate(*given, **named)),
            )
        )
        if self._saved:
            self._call.say_resumed(self._saved)
            self._stack.enter_context(replaced(trainer.args, eval_on_start=False))
        if self._saved and self._saved["is_exact"] and (start := self._saved["in_stream"]):
            load = trainer._init_training_state  # It takes every step for one of the first pass.
            self._stack.enter_context(
                replaced(trainer, _init_training_state=lambda *given: load(*given) and start)
            )
        hooks = {
            name: lambda _, *given, name=name, **named: getattr(self, name)(**named)
            for name in dir(self)
            if name.startswith("on_")
        }
        kind = sys.modules["transformers.trainer"].TrainerCallback
        trainer.add_callback(callback := type("Resume", (kind,), hooks)())
        self._stack.callback(trainer.remove_callback, callback)

    # The Trainer calls these methods.

    def on_train_begin(self, train_dataloader: Any = None, **_: object) -> None:
        trainer, saved = self._trainer, self._saved
        self._step = trainer.state.global_step
        self._follow(train_dataloader)
        if not saved:
            self._call.require_no_step_back(self._step)
            return
        self._call.restore_buckets(saved, {"model": trainer.model_wrapped})
        for callback, attributes in zip(self._stateful(), saved["callbacks"], strict=False):
            vars(callback).update(attributes)
        for name in saved["has_workers"]:  # Persistent workers draw their seed when they start.
            loader = trainer.get_eval_dataloader(None if name == "eval" else name)
            iter(getattr(loader, "base_dataloader", loader))
        self._used = saved["used"]
        if not saved["is_exact"]:
            return
        if self._place is not None and saved["place"]:
            self._place.go_to(saved["place"])
            same = {"get_resumed_dataloader": lambda loader, _: loader, "_load_rng_state": id}
            self._stack.enter_context(replaced(trainer, **same))
        randomness.restore(saved["random"])
        self._finish_step(saved)
        self._random = randomness.take()
        if not saved["place"]:  # The Trainer skips the used batches itself, and then asks for this.
            random, self._random = self._random, None
            restore = {"_load_rng_state": lambda _: randomness.restore(random)}
            self._stack.enter_context(replaced(trainer, **restore))

    def on_epoch_end(self, **_: object) -> None:
        self._used = 0
        if self._place is not None:
            self._place.end_pass()

    def on_save(self, **_: object) -> None:
        trainer = self._trainer
        path = Path(
            os.path.abspath(trainer.args.output_dir), f"checkpoint-{trainer.state.global_step}"
        )
        if self._call.is_main:
            with ignoring(OSError):
                signature = ownership.signature(trainer.state.global_step)
                (path / _SIGNATURE).write_text(json.dumps(signature))
        if not trainer.args.save_only_model and calls.from_rank_0(path.is_dir):
            self._commit(path)

    def on_prediction_step(self, **_: object) -> None:
        if not self._before_evaluation or self._call.verdict(can_save=False) != "stop":
            return
        before, self._before_evaluation = self._before_evaluation, None
        # Averaged weights may have been swapped in. The save then waits for the next step.
        is_same = before.weights == calls.fingerprint(self._trainer.model)
        if all(peers.find().gather("evaluation", is_same)):
            self._save(before)
            self._call.leave(self._trainer.state.global_step)

    # These methods stand around the Trainer's own.

    def _follow(self, loader: Any) -> None:
        """Follow the loader that accelerate reads from. Otherwise the Trainer finds the place."""
        trainer = self._trainer
        kind = type(loader).__name__
        if (
            kind in ("DataLoaderShard", "DataLoaderDispatcher")
            and not loader.use_stateful_dataloader
            and hasattr(trainer, "get_resumed_dataloader")
            and not trainer.args.ignore_data_skip
        ):
            self._place = self._call.follow(loader.base_dataloader)
            self._stream = None if hasattr(loader.dataset, "__len__") else loader
            if kind == "DataLoaderDispatcher" and not loader.split_batches:
                self._per_batch = trainer.args.world_size  # Rank 0 reads for all.
                self._place.keep_last(self._per_batch)
            # accelerate calls this method by its name, while `iter` takes the class's.
            self._stack.enter_context(
                replaced(loader.base_dataloader, __iter__=self._place.__iter__)
            )

    def _fetch(self, fetch: Callable[..., Any], *given: Any) -> Any:
        state = self._trainer.state
        if self._saved and self._step == state.global_step and self._is_finished():
            self._trainer.control.should_training_stop = True
            return [], None
        if self._random:
            randomness.restore(self._random)
            self._random = None
        if self._step != state.global_step:
            self._step = state.global_step
            if verdict := self._call.verdict():
                self._save()
                if verdict == "stop":
                    self._call.leave(self._step)
        batches, count = fetch(*given)
        self._used += len(batches)
        return batches, count

    def _evaluate(self, evaluate: Callable[[], Any]) -> Any:
        trainer = self._trainer
        if trainer.state.global_step:
            weights = calls.fingerprint(trainer.model)
            self._before_evaluation = calls.Before(randomness.take(), weights, self._workers())
        try:
            return evaluate()
        finally:
            self._before_evaluation = None

    def _finish_step(self, saved: calls.State) -> None:
        """Do what was left of the saved step: its evaluation, and the end of its epoch."""
        trainer = self._trainer

        def log_save_evaluate() -> None:
            loss, model = torch.tensor(0.0, device=trainer.args.device), trainer.model_wrapped
            epoch = int(trainer.state.epoch)
            trainer._maybe_log_save_evaluate(
                loss, None, model, None, epoch, self._ignored_keys, time.time()
            )

        if saved["saves_after_evaluation"] is not None:
            trainer.control.should_evaluate = True
            trainer.control.should_save = saved["saves_after_evaluation"]
            log_save_evaluate()
        if saved["ends_epoch"]:
            if self._place is not None and saved["place"]:
                self._place.go_to(saved["next_place"])
            trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
            log_save_evaluate()

    def _is_finished(self) -> bool:
        """Tell whether the save is from the call's end. The Trainer would take one step more."""
        waited = (
            each.early_stopping_patience_counter >= each.early_stopping_patience
            for each in self._stateful()
            if hasattr(each, "early_stopping_patience")
        )
        return self._step >= self._trainer.state.max_steps or any(waited)

    def _stateful(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if hasattr(each, "from_state")]

    def _workers(self) -> list[str]:
        """Name the evaluation's loaders whose persistent workers have started."""
        loaders = getattr(self._trainer, "_eval_dataloaders", {}).items()
        return [name for name, each in loaders if getattr(each, "_iterator", None) is not None]

    def _save(self, before: calls.Before | None = None) -> None:
        """Save. In an evaluation, `before` has the state from its start."""
        trainer, folder = self._trainer, self._call.new_folder()
        with (
            replaced(trainer, _get_output_dir=lambda trial: str(folder)),
            replaced(trainer.args, push_to_hub=False, save_only_model=False),
            randomness.left_unchanged(),
        ):
            trainer._save_checkpoint(trainer.model_wrapped, None)
        self._commit(folder / f"checkpoint-{trainer.state.global_step}", before)

    def _commit(self, path: Path, before: calls.Before | None = None) -> None:
        trainer, place = self._trainer, self._place
        is_whole_epoch, in_stream = float(trainer.state.epoch).is_integer(), None
        if self._stream is not None:
            is_whole_epoch = self._stream.end_of_dataloader or not self._used
            in_stream = int(trainer.state.epoch) + is_whole_epoch, self._used * (not is_whole_epoch)
            if is_whole_epoch and trainer.state.global_step >= trainer.state.max_steps:
                in_stream = sys.maxsize, 0  # No further pass is to begin.
        ends_epoch = bool(self._used) and is_whole_epoch
        if not self._used and not is_whole_epoch:  # A callback has cut the epoch short.
            place = None
        next_place, used = None, self._used * self._per_batch
        if place is not None and ends_epoch:
            (next_pass := copy.copy(place)).end_pass()
            next_place = next_pass.state()
        state = {
            "place": None if place is None else place.state(place.fetched - used),
            "next_place": next_place,
            "in_stream": in_stream,
            "used": self._used,
            "ends_epoch": ends_epoch,
            "saves_after_evaluation": trainer.control.should_save if before else None,
            "callbacks": [each.state().get("attributes", {}) for each in self._stateful()],
            "has_workers": before.workers if before else self._workers(),
        }
        self._call.commit(
            trainer.state.global_step,
            state,
            {"model": trainer.model_wrapped},
            path,
            before and before.random,
        )
