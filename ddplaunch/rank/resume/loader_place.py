"""Follow a data loader through an epoch, and bring a fresh one to the same place.

The loader itself is not changed, and gives the same batches from the same random numbers.
"""

import copy
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, IterableDataset

from ddplaunch.rank.resume import randomness
from ddplaunch.rank.saves.differences import digest

State = dict[str, Any]


def place_in(loader: Any, on_inexact: Callable[[str], None]) -> "Place":
    """`on_inexact` is given the reason, if the loader does not come back to its place."""
    if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
        return _OwnState(loader, on_inexact)
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    if is_plain and not isinstance(loader.dataset, IterableDataset):
        return _Indexed(loader, on_inexact)
    return Place(loader, on_inexact)


class Place:
    """An iterable over any loader. This class resumes by loading the used batches again."""

    def __init__(self, loader: Any, on_inexact: Callable[[str], None]) -> None:
        self.loader, self._on_inexact = loader, on_inexact
        self.fetched = 0  # in this pass
        self._has_ended = False
        self._last: deque[Any] = deque(maxlen=1)
        self._at_start: State | None = None  # the generators, as the iterator was made
        self._saved: State | None = None

    def __len__(self) -> int:
        return len(self.loader)

    def keep_last(self, count: int) -> None:
        """Prepare for a reader that fetches this many batches ahead."""
        self._last = deque(maxlen=count)

    def state(self, unused: int = 0) -> State:
        """Describe the place. The last `unused` batches are fetched, but not trained on."""
        return self._saved or {
            "fetched": self.fetched,
            "has_ended": self._has_ended,
            "unused": list(self._last)[-unused:] if unused > 0 else [],
            "at_start": self._at_start,
            **self._own_state(),
        }

    def go_to(self, state: State) -> None:
        """Have the next pass begin at this place."""
        self._saved = state

    def end_pass(self) -> None:
        """Note that this pass is over, although the next has not begun."""
        self.fetched, self._has_ended, self._at_start = 0, False, None

    def __iter__(self) -> Iterator[Any]:
        saved, self._saved = self._saved, None
        self.end_pass()
        if saved:
            self._take_up(saved)
        if not (saved and saved["at_start"]):
            self._at_start = self._generators()
            return self._follow(self._open_next(saved) if saved else self._open(), [])
        self.fetched, self._at_start = saved["fetched"] - len(saved["unused"]), saved["at_start"]
        with randomness.left_unchanged():
            batches = self._reopen(saved)
        return self._follow(iter(()) if saved["has_ended"] else batches, saved["unused"])

    def close(self) -> None:
        """Let go of any workers that this object keeps."""

    def _follow(self, batches: Iterator[Any], unused: list[Any]) -> Iterator[Any]:
        for batch in itertools.chain(unused, batches):
            self.fetched += 1
            self._last.append(copy.copy(batch) if isinstance(batch, dict | list) else batch)
            yield batch
        self._has_ended = True

    def _own_state(self) -> State:
        return {"digest": digest(list(self._last)) if self.fetched else None}

    def _take_up(self, saved: State) -> None:
        """Restore what lasts from one pass to the next."""

    def _open(self) -> Iterator[Any]:
        return cast(Iterator[Any], iter(self.loader))

    def _open_next(self, saved: State) -> Iterator[Any]:
        """Begin a pass after a save that was made between two."""
        return self._open()

    def _reopen(self, saved: State) -> Iterator[Any]:
        self._restore(saved["at_start"])
        batches = self._open()
        self._last = deque(itertools.islice(batches, saved["fetched"]), self._last.maxlen)
        if saved["digest"] not in (None, digest(list(self._last))):
            self._on_inexact("the stream of data gave other batches when it was replayed")
        return batches

    def _private_generators(self) -> list[torch.Generator]:
        owners = [self.loader]
        for owner in itertools.islice(owners, 10):  # It grows, as samplers may wrap one another.
            inner = (getattr(owner, name, None) for name in ("sampler", "batch_sampler"))
            owners += [each for each in inner if each is not None]
        found = (getattr(owner, "generator", None) for owner in owners)
        return [each for each in found if isinstance(each, torch.Generator)]

    def _generators(self) -> State:
        private = [each.get_state() for each in self._private_generators()]
        return {"global": randomness.take(with_gpus=False), "private": private}

    def _restore(self, generators: State) -> None:
        randomness.restore(generators["global"])
        for each, state in zip(self._private_generators(), generators["private"], strict=False):
            each.set_state(state)


class _OwnState(Place):
    """The place in a loader that can save it, as torchdata's can."""

    def _own_state(self) -> State:
        return {"own": self.loader.state_dict()}

    def _take_up(self, saved: State) -> None:
        self.loader.load_state_dict(saved["own"])

    def _reopen(self, saved: State) -> Iterator[Any]:
        return iter(()) if saved["has_ended"] else self._open()


class _Indexed(Place):
    """The place in a DataLoader over a map-style data set, which skips samples by their indices.

    Each batch from a worker comes with the state of that worker's generators. Workers take turns,
    so a resume begins with the first worker's turn, and loads under one batch each in vain.
    """

    def __init__(self, loader: Any, on_inexact: Callable[[str], None]) -> None:
        super().__init__(loader, on_inexact)
        self._lasting: Any = None  # the iterator, if its workers are persistent
        self._at_first_draw: State | None = None
        self._first_indices: int | None = None
        self._workers: list[bytes] = []  # their states, when each had last taken its turn
        self._round: list[bytes] = []  # those of the workers that have taken another since
        self._replayed: State | None = None
        self._seeded_by: State | None = None  # what `_at_start` was when the workers were made

    def end_pass(self) -> None:
        super().end_pass()
        is_kept = self.loader.persistent_workers
        self._workers = self._round + self._workers[len(self._round) :] if is_kept else []
        self._round, self._at_first_draw, self._first_indices = [], None, None
        self._replayed = None

    def close(self) -> None:
        self._lasting = None

    def _own_state(self) -> State:
        return {
            "at_first_draw": self._at_first_draw,
            "first_indices": self._first_indices,
            "workers": self._workers,
            "skipped": self.fetched - len(self._round),
            "seeded_by": self._seeded_by if self.loader.persistent_workers else None,
            "private": self._generators()["private"],
        }

    def _take_up(self, saved: State) -> None:
        self._lasting, self._workers = None, saved["workers"][: self.loader.num_workers]
        self._restore({"global": randomness.take(), "private": saved["private"]})

    def _open_next(self, saved: State) -> Iterator[Any]:
        if not saved["seeded_by"]:
            return self._open()
        with randomness.left_unchanged():  # The workers that lasted drew their seed long ago.
            randomness.restore(saved["seeded_by"]["global"])
            return self._open()

    def _reopen(self, saved: State) -> Iterator[Any]:
        self._replayed = saved
        self._at_first_draw, self._first_indices = saved["at_first_draw"], saved["first_indices"]
        self._restore(saved["seeded_by"] or saved["at_start"])
        batches = self._open()
        deque(itertools.islice(batches, saved["fetched"] - saved["skipped"]), maxlen=0)
        if not self.loader.num_workers:  # Its sampler is replayed only if a batch is asked for.
            self._restore({"global": randomness.take(), "private": saved["private"]})
        return batches

    def _open(self) -> Iterator[Any]:
        twin = copy.copy(self.loader)
        sampler = "sampler" if twin.batch_sampler is None else "batch_sampler"
        # DataLoader refuses to have its samplers set, and persistent workers keep the first one.
        ours = _Sampler(self._indices, getattr(twin, sampler))
        vars(twin).update({sampler: ours, "_iterator": self._lasting})
        if not twin.num_workers:
            return cast(Iterator[Any], iter(twin))
        twin.collate_fn = functools.partial(_collate, twin.collate_fn)
        twin.worker_init_fn = functools.partial(_start_worker, twin.worker_init_fn, self._workers)
        if self._lasting is None:
            self._seeded_by = self._generators()
        batches = iter(twin)
        self._lasting = batches if twin.persistent_workers else None
        return map(self._unpack, batches)

    def _unpack(self, sent: Any) -> Any:
        batch, state = sent
        self._round.append(state)
        if len(self._round) == self.loader.num_workers:
            self._workers, self._round = self._round, []
        return batch

    def _indices(self) -> Iterator[Any]:
        loader, saved, self._replayed = self.loader, self._replayed, None
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        if saved and saved["at_first_draw"]:
            with randomness.left_unchanged():
                self._restore(saved["at_first_draw"])
                indices = iter(sampler)
                first = list(itertools.islice(indices, 1))
                indices = itertools.chain(first, indices)
                deque(itertools.islice(indices, saved["skipped"]), maxlen=0)
            if digest(first) != saved["first_indices"]:
                self._on_inexact("the sampler gave another order when it was replayed")
        else:
            self._at_first_draw, indices = self._generators(), iter(sampler)
            first = list(itertools.islice(indices, 1))
            self._first_indices, indices = digest(first), itertools.chain(first, indices)
        yield from indices


class _Sampler:
    def __init__(self, indices: Callable[[], Iterator[Any]], sampler: Any) -> None:
        self._indices, self.sampler = indices, sampler  # --verify looks for one that shuffles.

    def __iter__(self) -> Iterator[Any]:
        return self._indices()


def _collate(collate: Callable[[Any], Any], samples: Any) -> tuple[Any, bytes]:
    return collate(samples), randomness.as_bytes()


def _start_worker(start: Callable[[int], None] | None, states: list[bytes], number: int) -> None:
    if start:
        start(number)
    if number < len(states):
        randomness.restore_bytes(states[number])
