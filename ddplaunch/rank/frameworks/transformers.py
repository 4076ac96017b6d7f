"""Have transformers' Trainer, and those built on it, save at the next step and be requeued."""

import glob
import os
import sys
from typing import Any

from ddplaunch.comms import protocol
from ddplaunch.rank import agent_pipe
from ddplaunch.rank.api import world
from ddplaunch.rank.frameworks import stopping
from ddplaunch.rank.hooks.stop_request import Stopper


def make_callback(trainer: Any) -> type | None:
    """Build the callback for this `transformers.trainer` module, or warn if it cannot take one."""
    version = getattr(sys.modules["transformers"], "__version__", "")
    if not hasattr(trainer, "DEFAULT_CALLBACKS") or not hasattr(trainer, "TrainerCallback"):
        stopping.warn(f"the Trainer of transformers {version} will not save when it is warned.")
        return None
    stopping.check_version("transformers", version, ["5"])

    class SaveAndRequeue(trainer.TrainerCallback):  # type: ignore[misc]
        _stopper: Stopper | None = None  # All Trainers share one.
        _due = _saved = False

        def on_train_begin(self, args: Any, state: Any, *_: object, **__: object) -> None:
            if SaveAndRequeue._stopper is None:
                SaveAndRequeue._stopper = stopping.listen()
                _check_resumed(args.output_dir, state.global_step)

        def on_step_end(self, args: Any, state: Any, control: Any, **_: object) -> None:
            self._due = self._stopper is not None and self._stopper.should_stop()
            if self._due and not control.should_training_stop:
                control.should_save, control.should_evaluate = True, False

        def on_save(self, args: Any, state: Any, control: Any, **_: object) -> None:
            self._saved = self._due and not control.should_training_stop

        # Leave at the next step or epoch's end, so that other callbacks hear of the save too.
        def on_step_begin(self, args: Any, state: Any, *_: object, **__: object) -> None:
            if self._saved:
                stopping.leave_for_requeue(state.global_step)

        on_epoch_end = on_step_begin

    return SaveAndRequeue


def _check_resumed(folder: str, step: int) -> None:
    has_saved = glob.glob(os.path.join(glob.escape(folder), "checkpoint-*"))
    if world.current().config.requeues and has_saved and not step:
        agent_pipe.tell(protocol.StartedOver(world.current().config.restart_count))
        stopping.warn(
            f"the requeued job trains from step 0, although {folder} has a checkpoint. "
            "Pass resume_from_checkpoint to train()."
        )
