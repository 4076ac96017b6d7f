"""Hydra finds this module by itself, and then offers `hydra/launcher=ddplaunch` for --multirun.

Every Hydra program imports it, so it imports only names that all releases of Hydra have.
"""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core import utils
from hydra.core.config_store import ConfigStore
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, configure_log, run_job, setup_globals
from hydra.plugins.launcher import Launcher
from hydra.types import TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict

import ddplaunch

# Any other keyword of ddplaunch.submit can be added with a plus, as in +hydra.launcher.qos=high.
_KEYS = """
    config nodes gpus_per_node ntasks_per_node cpus_per_gpu cpus_per_task time mem partition account
    pack setup env sbatch launch snapshot
""".split()
_DEFAULTS = {"_target_": f"{__name__}.DdplaunchLauncher", "name": "${hydra.job.name}"}
_FIELDS = [(key, Any, _DEFAULTS.get(key)) for key in (*_DEFAULTS, *_KEYS)]
ConfigStore.instance().store(
    "ddplaunch", dataclasses.make_dataclass("DdplaunchConf", _FIELDS), "hydra/launcher"
)


class DdplaunchLauncher(Launcher):
    def __init__(self, **keys: Any) -> None:
        plain: Any = OmegaConf.to_container(OmegaConf.create(keys), resolve=True)
        self._keys = {key: value for key, value in plain.items() if value is not None}

    def setup(self, *, hydra_context: Any, task_function: TaskFunction, config: DictConfig) -> None:
        self._context, self._function, self._config = hydra_context, task_function, config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        hydra = self._config.hydra
        configure_log(hydra.hydra_logging, hydra.verbose)
        (folder := Path(hydra.sweep.dir)).mkdir(parents=True, exist_ok=True)
        keys, pattern = self._keys, str(folder.absolute()).replace("%", "%%")
        defaults = {"output": f"{pattern}/%A_%a.out"}
        if "pack" in keys:
            defaults = {"output": f"{pattern}/%j.out", "log_dir": f"{pattern}/%j"}
        given = {*keys.get("sbatch", ()), *keys.get("launch", ())}
        keys = {k: v for k, v in defaults.items() if k not in given} | keys
        sweep = [
            {"number": number, "overrides": _Overrides(overrides)}
            for number, overrides in enumerate(job_overrides, initial_job_idx)
        ]
        job = ddplaunch.submit(self._run, Singleton.get_state(), sweep=sweep, **keys)
        for line in [*job.warnings, f"submitted job {job.id}; see `ddplaunch status {job.id}`"]:
            logging.getLogger(__name__).info(line)
        job.wait()
        return list(map(_outcome, job.tasks, job_overrides))

    def _run(self, rank: int, state: Any, number: int, overrides: Sequence[str]) -> JobReturn:
        Singleton.set_state(state)
        setup_globals()
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = number
        outcome = run_job(
            self._function, config, "hydra.sweep.dir", "hydra.sweep.subdir", self._context
        )
        if (
            outcome.status != utils.JobStatus.COMPLETED
        ):  # Hydra has caught it, and the rank must fail.
            raise outcome._return_value
        return outcome


class _Overrides(tuple[str, ...]):
    def __str__(self) -> str:
        return " ".join(self)


def _outcome(task: "ddplaunch.Job", overrides: Sequence[str]) -> JobReturn:
    """Return what rank 0 has returned, or the task's failure."""
    try:
        outcome: JobReturn = task.result()[0]
    except (ddplaunch.RankError, ddplaunch.LaunchError) as error:
        outcome = JobReturn(overrides=overrides, status=utils.JobStatus.FAILED, _return_value=error)
    return outcome
