"""One call of `fit()`, `train()` or `resumable()`: its saves, and when the next one is due."""

import functools
import itertools
import json
import math
import os
import shutil
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch

from ddplaunch import schedulers
from ddplaunch.base.debug import ignoring
from ddplaunch.base.errors import LaunchError, say
from ddplaunch.base.processes import WARNING_SIGNALS
from ddplaunch.comms import protocol
from ddplaunch.rank import agent_pipe
from ddplaunch.rank.api import peers, stores, world
from ddplaunch.rank.hooks import agentless, ddp_buckets
from ddplaunch.rank.hooks.stop_request import Stopper, Verdict
from ddplaunch.rank.resume import randomness, run_record
from ddplaunch.rank.resume.loader_place import Place, place_in
from ddplaunch.rank.saves import checkpoints, files

SAVES_FOLDER = ".ddplaunch-resume"
_DEFAULT_PERIOD_S = 1800
_numbers = itertools.count(1)

State = dict[str, Any]


class Before(NamedTuple):
    """The state at the start of a validation, from which it can be done again."""

    random: randomness.State
    weights: list[str]  # their fingerprint
    workers: list[Any]  # which of its loaders had persistent workers running


def from_rank_0(decide: Callable[[], Any]) -> Any:
    """Return on every rank what `decide` returns on rank 0, or raise its LaunchError there too."""
    current = world.current()
    key = current.next_key("from_rank_0")
    if current.config.rank == 0:
        try:
            answer = {"value": decide()}
        except LaunchError as error:
            answer = {"error": str(error)}
        current.store.set(f"{key}/answer", json.dumps(answer))
        stores.release(current.store, key)
    stores.await_release(current.store, key, however_long=True)
    answer = json.loads(current.store.get(f"{key}/answer"))
    if "error" in answer:
        raise LaunchError(answer["error"])
    return answer["value"]


@functools.cache
def signals_to_save_on() -> Sequence[int] | None:
    """Return the signals on which a framework saves, or None if this run can never resume."""
    recovery = world.current().config.recovery
    job = schedulers.current().job
    if recovery.requeue_on or recovery.outlives_nodes or from_rank_0(job.may_be_requeued):
        return (*WARNING_SIGNALS, signal.SIGTERM)
    return () if recovery.max_restarts or recovery.save_every else None


def fingerprint(model: torch.nn.Module) -> list[str]:
    """Return something cheap that shows whether the weights have been swapped for others."""
    trained = [each.detach() for each in model.parameters() if each.requires_grad]
    local = [
        getattr(each, "to_local", lambda each=each: each)() for each in trained[:4] + trained[-4:]
    ]
    return [repr(each.sum().item()) for each in local]


class Call:
    """Every rank must make one for each call, and use its methods alike."""

    def __init__(self, folder: Path, numbers: Sequence[int], is_scripts: bool = False) -> None:
        """Find this call's earlier saves. They are in `folder` if that `is_scripts` own.

        Otherwise they are ours: hidden below `folder`, and removed when the run succeeds.
        """
        self._world, self._number = world.current(), next(_numbers)
        config = self._world.config
        self.is_main = config.rank == 0
        self._is_scripts = is_scripts
        self._places: list[Place] = []
        self._kept: list[str | None] = []
        self._is_save_due = False
        self.facts: State = from_rank_0(lambda: self._look_up(Path(os.path.abspath(folder))))
        self.folder = Path(self.facts["folder"])
        is_asked = config.recovery.max_restarts or config.recovery.outlives_nodes
        self._period_s = config.recovery.save_every or (is_asked and _DEFAULT_PERIOD_S) or math.inf
        self._stopper = Stopper(self._world, numbers, yields_to_script=True)
        self._schedule()

    def _look_up(self, root: Path) -> State:
        facts: State = {"folder": str(root)}
        if not agent_pipe.is_connected():
            return facts
        record = run_record.of(self._world.config)
        record.check_progress()
        if not self._is_scripts:
            name = f"{self._world.config.run_id}-{record.key}-{self._number}"
            facts["folder"] = str(root / SAVES_FOLDER / name)
        facts |= record.call(self._number)
        ours = [] if self._is_scripts else [facts["folder"]]
        agent_pipe.tell(protocol.RemoveOnSuccess([*ours, str(record.path)], str(record.folder)))
        return facts

    def note(self, **facts: Any) -> None:
        """Keep these facts for the call's later starts, in `facts`."""
        if self.is_main and agent_pipe.is_connected():
            run_record.of(self._world.config).note(self._number, **facts)

    def follow(self, loader: Any) -> Place:
        self._places.append(place := place_in(loader, self.inexact))
        return place

    def inexact(self, why: str) -> None:
        """Say why the resume is not exact, once for the whole job."""
        if self._world.store.add(f"inexact/{self._number}/{why}", 1) == 1:
            say(f"warning: the resume is not exact: {why}")

    # These methods resume.

    def newest(self) -> State | None:
        """Return the newest whole save. A framework's files must be as they were written."""
        job = peers.find()
        for state in checkpoints.whole_states(job, self.folder, weights_only=False, warns=False):
            if not isinstance(state, dict) or "ranks" not in state:
                raise LaunchError(f"{self.folder} holds other checkpoints. Name a new folder.")
            if from_rank_0(lambda state=state: _is_whole(state)):  # type: ignore[misc]
                self._kept = [state["files"]]
                is_exact = state["ranks"] == job.size
                return (
                    state
                    if is_exact
                    else state | {"random": None, "buckets": {}, "is_exact": False}
                )
            if self.is_main:
                say(f"warning: {state['files']} is not whole, so an earlier save is looked for")
        return None

    def say_resumed(self, state: State) -> None:
        if self.is_main:
            say(f"resuming after step {state['step']}")
        if state["ranks"] != (size := self._world.config.world_size):
            self.inexact(f"it was saved by {state['ranks']} ranks, and there are {size} now")

    def restore_buckets(self, state: State, models: dict[str, Any]) -> None:
        for name, order in state["buckets"].items():
            if not ddp_buckets.restore(models.get(name), order):
                self.inexact("DDP's buckets were not restored, which changes a step's rounding")

    def require_no_step_back(self, step: int) -> None:
        """Raise if a start with no save of ours begins behind the step that we had saved."""
        if step < (saved := self.facts.get("step", 0)):
            raise LaunchError(
                f"this start would begin at step {step}, but the run saved step {saved} in "
                f"{self.folder}, and that is gone. Save to a folder that lasts, and that every "
                "node can read."
            )

    # These methods save.

    def verdict(self, can_save: bool = True) -> Verdict:
        """Say whether to save now, and whether to stop then. Call it equally often on each rank.

        In a place where only a stop is worth a save, `can_save` is False.
        """
        verdict = self._stopper.verdict()
        self._is_save_due |= verdict == "save"
        if verdict == "stop":
            return verdict
        return "save" if self._is_save_due and can_save else None

    def save_soon(self) -> None:
        self._stopper.save_at = 0

    def new_folder(self) -> Path:
        """Return a place for a framework's files, which `commit` then makes a save of."""
        return self.folder / str(from_rank_0(lambda: f"files-{os.urandom(4).hex()}"))

    def commit(
        self,
        step: int,
        state: State,
        models: dict[str, Any],
        files_at: Path | None = None,
        random: randomness.State | None = None,
    ) -> None:
        """Save `state`, and this rank's generators. `files_at` holds what a framework has saved."""
        job = peers.find()
        job.gather("commit", None)  # Every rank has written its files by now.
        state = state | {
            "step": step,
            "ranks": job.size,
            "is_exact": True,
            "random": random or randomness.take(),
            "buckets": {name: ddp_buckets.order(model) for name, model in models.items()},
            "files": files_at and str(files_at),
            "sizes": from_rank_0(lambda: _flushed_sizes(files_at) if files_at else {}),
        }
        checkpoints.save(job, state, self.folder, by_all=True)
        self.note(folder=str(self.folder), step=step, script_is_ahead=False)
        self._kept = [*self._kept[-1:], state["files"]]
        for old in self.folder.glob("files-*") if self.is_main else ():
            if not any(Path(kept).is_relative_to(old) for kept in self._kept if kept):
                shutil.rmtree(old, ignore_errors=True)
        self._schedule()

    def _schedule(self) -> None:
        self._is_save_due = False
        if self.is_main:
            self._stopper.save_at = time.monotonic() + self._period_s

    def leave(self, step: int) -> NoReturn:
        """Exit for a requeue, so that later code does not take the training for finished."""
        if self.is_main:
            say(f"saved at step {step}, for a requeue")
        self._stopper.close()
        agentless.leave_for_requeue(self._world)

    def close(self) -> None:
        self._stopper.close()
        self._stopper.let_term_end_the_rank()
        for place in self._places:
            place.close()


def _flushed_sizes(folder: Path) -> dict[str, int]:
    paths = [folder] if folder.is_file() else [path for path in folder.rglob("*") if path.is_file()]
    for path in paths:
        with ignoring(OSError):
            files.flush(path)
    return {str(path): path.stat().st_size for path in paths}


def _is_whole(state: State) -> bool:
    sizes = state["sizes"].items()
    return all(os.path.isfile(path) and os.path.getsize(path) == size for path, size in sizes)
