"""Make Lightning save and requeue under ddplaunch, as it does by itself only under bare srun.

Lightning loads these factories, which pyproject.toml names, wherever ddplaunch is installed.
"""

import glob
import signal
from importlib import import_module
from typing import Any

from ddplaunch.rank import agent_pipe
from ddplaunch.rank.hooks import signal_handlers


def for_lightning() -> list[Any]:
    return _callbacks("lightning.pytorch")


def for_pytorch_lightning() -> list[Any]:
    return _callbacks("pytorch_lightning")


def _callbacks(package: str) -> list[Any]:
    if not agent_pipe.is_connected():
        return []
    # Lightning loads this file in every process, so the rest waits until there is an agent.
    from ddplaunch.rank.api import world
    from ddplaunch.rank.frameworks import stopping
    from ddplaunch.rank.hooks.stop_request import Stopper

    lightning: Any = import_module(package)
    try:
        slurm = import_module(f"{package}.plugins.environments").SLURMEnvironment
        if not world.entered or not slurm.detect():  # Only then does Lightning resume by itself.
            return []
    except (ImportError, AttributeError) as error:
        stopping.warn(f"Lightning {lightning.__version__} will not save when warned: {error}")
        return []
    stopping.check_version("Lightning", lightning.__version__, ["2"])

    class SaveAndRequeue(lightning.Callback):  # type: ignore[misc]
        _stopper: Stopper | None = None

        def on_fit_start(self, trainer: Any, _: object) -> None:
            self._scripts_term = signal.getsignal(signal.SIGTERM)

        def on_train_start(self, trainer: Any, _: object) -> None:
            self._step = trainer.global_step
            connector = getattr(trainer, "_accelerator_connector", trainer.strategy)
            environment = getattr(connector, "cluster_environment", None)
            # Under srun too, either of these turns its requeue off.
            if signal_handlers.script_handles(signal.SIGUSR1) or not getattr(
                environment, "auto_requeue", True
            ):
                return
            self._stopper = self._stopper or stopping.listen()
            if stopping.stops_on_term():  # Lightning's own handler would end the run unsaved.
                signal_handlers.restore(signal.SIGTERM, self._scripts_term)

        def on_train_batch_end(self, trainer: Any, *_: object) -> None:
            stepped, self._step = trainer.global_step != self._step, trainer.global_step
            if not (self._stopper and stepped and self._stopper.should_stop()):
                return
            for logger in trainer.loggers:
                logger.finalize("finished")
            trainer.save_checkpoint(trainer.strategy.broadcast(_next_path(trainer)))
            stopping.leave_for_requeue(self._step)

        def __reduce__(self) -> Any:
            """Pickle as a plain callback, as a model saved whole holds its trainer's callbacks."""
            return lightning.Callback, ()

    return [SaveAndRequeue()]


def _next_path(trainer: Any) -> str:
    """Return the next numbered checkpoint's path. `fit` resumes from the highest."""
    from fsspec.core import url_to_fs

    files, folder = url_to_fs(str(trainer.default_root_dir))
    numbers = [
        name.rpartition("_")[2][:-5]
        for name in files.glob(f"{glob.escape(folder)}/hpc_ckpt_*.ckpt")
    ]
    number = max(map(int, filter(str.isdecimal, numbers)), default=0) + 1
    return f"{trainer.default_root_dir}/hpc_ckpt_{number}.ckpt"
