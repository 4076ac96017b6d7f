"""Provide resumable(), a loop over batches that saves between steps and goes on where it was."""

import contextlib
import itertools
import os
import signal
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from ddplaunch.base.errors import LaunchError
from ddplaunch.base.processes import WARNING_SIGNALS
from ddplaunch.rank.api import peers, world
from ddplaunch.rank.hooks import agentless, excepthook
from ddplaunch.rank.resume import call as calls
from ddplaunch.rank.resume import randomness
from ddplaunch.rank.resume.loader_place import Place
from ddplaunch.rank.resume.objects import Objects
from ddplaunch.rank.saves import ownership

_END = object()


class Step(NamedTuple):
    """One turn of a `resumable` loop."""

    batch: Any
    number: int  # from 1, over all epochs
    epoch: int  # from 0
    ends_epoch: bool


def resumable(
    loader: Iterable[Any],
    folder: str | os.PathLike[str],
    /,
    epochs: int | None = 1,
    **objects: Any,
) -> Iterator[Step]:
    """Yield a Step for each batch of each epoch, from where the last save in `folder` was made.

    `objects` are anything with `state_dict` and `load_state_dict`, and are restored first.
    Every rank must run the same number of steps. With `epochs=None` the loop has no end.
    """
    excepthook.hide_our_tracebacks()
    if epochs is not None and (not isinstance(epochs, int) or epochs < 0):
        raise LaunchError(f"resumable was given epochs={epochs!r}. Give a whole number, or None.")
    if isinstance(loader, Iterator) and epochs != 1:
        raise LaunchError("resumable can read an iterator only once. Give it the loader itself.")
    return _Loop(loader, Path(folder), Objects(objects)).steps(epochs)


class _Loop:
    def __init__(self, loader: Any, folder: Path, objects: Objects) -> None:
        current = world.current()
        if peers.find().size != current.config.world_size:
            raise LaunchError(
                f"resumable is in a group of {peers.find().size}, but the job has "
                f"{current.config.world_size} ranks. Start the ranks with ddplaunch or torchrun."
            )
        agentless.install_agentless_hooks(current)
        self._objects = objects
        self._call = calls.Call(folder, (*WARNING_SIGNALS, signal.SIGTERM), is_scripts=True)
        self._place = self._call.follow(loader)
        self._number = self._epoch = 0
        self._saved = self._call.newest()
        calls.from_rank_0(lambda: _claim(self._call.folder))
        if saved := self._saved:
            self._number, self._epoch = saved["step"], saved["epoch"]
            self._call.say_resumed(saved)
            self._call.restore_buckets(saved, objects.by_name)
            objects.load(saved)
        else:
            self._call.require_no_step_back(0)

    def steps(self, epochs: int | None) -> Iterator[Step]:
        with contextlib.closing(self._call), self._objects.watching_optimizers():
            first = self._number
            for epoch in itertools.islice(itertools.count(), self._epoch, epochs):
                self._epoch = epoch
                yield from self._steps_of_epoch(has_more=epochs is None or epoch + 1 < epochs)
            if self._number > first:
                self._save(has_unused=False)

    def _steps_of_epoch(self, has_more: bool) -> Iterator[Step]:
        place, saved, self._saved = self._place, self._saved, None
        _set_epoch(place.loader, self._epoch)
        if saved:
            place.go_to(saved["place"])
        batches = iter(place)
        if saved and saved["random"]:
            randomness.restore(saved["random"])
        is_empty = not saved
        for batch, is_last, has_unused in _with_ends(place, batches):
            self._number, is_empty = self._number + 1, False
            yield Step(batch, self._number, self._epoch, is_last)
            is_final = is_last and not has_more
            if self._objects.has_stepped() and not is_final:
                if verdict := self._call.verdict():
                    self._save(has_unused)
                if verdict == "stop":
                    self._call.leave(self._number)
        if is_empty and has_more:
            raise LaunchError(f"the loader gave no batch in epoch {self._epoch}. Give it data.")

    def _save(self, has_unused: bool) -> None:
        state, files = self._objects.save(self._call)
        state |= {"epoch": self._epoch, "place": self._place.state(has_unused)}
        self._call.commit(self._number, state, self._objects.by_name, files)


def _claim(folder: Path) -> None:
    try:
        ownership.claim(folder)
    except OSError as error:
        raise LaunchError(
            f"cannot save checkpoints in {folder} ({error.strerror}). Name another folder."
        ) from None


def _set_epoch(loader: Any, epoch: int) -> None:
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = (getattr(owner, "sampler", None) for owner in (loader, batch_sampler))
    owners = (loader, batch_sampler, *samplers, getattr(loader, "dataset", None))
    for owner in {id(each): each for each in owners}.values():
        if hasattr(owner, "set_epoch"):
            owner.set_epoch(epoch)  # type: ignore[union-attr]


def _with_ends(place: Place, batches: Iterator[Any]) -> Iterator[tuple[Any, bool, bool]]:
    """Yield each batch, whether it is the epoch's last, and whether the next has been fetched."""
    dataset = getattr(place.loader, "dataset", place.loader)
    if hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset):
        with contextlib.suppress(TypeError):  # Its sampler may have no length.
            length = len(place)
            return ((batch, place.fetched == length, False) for batch in batches)
    pairs = itertools.pairwise(itertools.chain(batches, [_END]))
    return ((batch, ahead is _END, ahead is not _END) for batch, ahead in pairs)
