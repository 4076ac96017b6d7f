"""resumable() with each kind of loader and launcher, and the parts that it is built from."""

import copy
import os
import pickle
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.processes import ddplaunch, run, succeeded, write
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ddplaunch.rank.resume import randomness
from ddplaunch.rank.resume.loader_place import place_in
from ddplaunch.rank.saves import differences

pytestmark = pytest.mark.local


class Noisy(Dataset):
    def __init__(self, length):
        self.length, self.loaded = length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded += 1
        return index + torch.rand(())


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(7).float())


def seen(make, stop_after=None):
    """Return three epochs of batches and of the loop's own draws, resumed after so many."""
    torch.manual_seed(0)
    place, kept, inexact = place_in(make(), pytest.fail), [], pytest.fail
    for _ in range(3):
        batches = iter(place)
        while (batch := next(batches, None)) is not None:
            kept.append((batch.tolist(), torch.rand(()).item()))
            if len(kept) == stop_after:
                state, random = pickle.loads(pickle.dumps((place.state(), randomness.take())))
                torch.manual_seed(1)
                (place := place_in(make(), inexact)).go_to(state)
                batches = iter(place)
                randomness.restore(random)
    return kept


def loader_of(size, shuffle, private, workers=0, persistent=False):
    return lambda: DataLoader(
        Noisy(7),
        size,
        shuffle,
        generator=torch.Generator().manual_seed(5) if private else None,
        num_workers=workers,
        persistent_workers=persistent,
    )


@given(st.integers(1, 4), st.booleans(), st.booleans(), st.integers(1, 21))
def test_loader_is_followed_unchanged_and_resumed_anywhere(size, shuffle, private, stop_after):
    make = loader_of(size, shuffle, private)
    torch.manual_seed(0)
    loader = make()
    plain = [(batch.tolist(), torch.rand(()).item()) for _ in range(3) for batch in loader]
    assert seen(make) == seen(make, stop_after) == plain


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@settings(max_examples=12)
@given(st.booleans(), st.booleans(), st.integers(1, 12))
def test_workers_draw_the_same_random_numbers_after_a_resume(private, persistent, stop_after):
    make = loader_of(2, True, private, 2, persistent)
    torch.manual_seed(0)
    loader = make()
    plain = [(batch.tolist(), torch.rand(()).item()) for _ in range(3) for batch in loader]
    assert seen(make, stop_after) == plain


@given(st.integers(1, 12))
def test_stream_is_replayed(stop_after):
    assert seen(lambda: DataLoader(Stream(), 2), stop_after) == seen(
        lambda: DataLoader(Stream(), 2)
    )


@given(st.integers(1, 12))
def test_loader_with_a_state_of_its_own_is_resumed_by_that(stop_after):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    assert seen(lambda: stateful(Noisy(7), 2), stop_after) == seen(lambda: stateful(Noisy(7), 2))


def test_late_resume_in_a_million_samples_loads_none_that_is_skipped():
    place = place_in(DataLoader(Noisy(10**6), 1000, shuffle=True), pytest.fail)
    next(iter(place))
    fresh = place_in(DataLoader(data := Noisy(10**6), 1000, shuffle=True), pytest.fail)
    fresh.go_to(place.state() | {"fetched": 999, "skipped": 999})
    assert (len(list(fresh)), data.loaded) == (1, 1000)


leaves = st.integers(0, 2) | st.integers(0, 2).map(torch.tensor) | st.tuples(st.booleans())
states = st.recursive(
    leaves,
    lambda parts: (
        st.dictionaries(st.sampled_from("ab"), parts, min_size=2) | st.lists(parts, max_size=2)
    ),
)


@given(states, states)
def test_a_ranks_part_turns_rank_0s_state_into_its_own(first, own):
    part = differences.beyond(own, differences.digests(first))
    assert repr_of(differences.applied(copy.deepcopy(first), part)) == repr_of(own)
    assert differences.beyond(copy.deepcopy(first), differences.digests(first)) == []


def repr_of(state):
    if isinstance(state, dict):
        return {key: repr_of(value) for key, value in state.items()}
    return list(map(repr_of, state)) if isinstance(state, list) else repr(state)


LOOP = """
    import os, signal, sys, time, torch, ddplaunch
    class Stream:
        def __iter__(self):
            return iter([os.getpid() if "changes" in sys.argv else 0] * 3)
    model = torch.nn.Linear(1, 1)
    for step in ddplaunch.resumable(Stream(), "saved", epochs=2, model=model):
        if os.environ.get("RANK", "0") == "0":
            print(f"{step.number} {step.epoch} {step.ends_epoch}\\n", end="", flush=True)
        if step.number == 2:
            os.kill(os.getpid(), signal.SIGUSR1)
            time.sleep(1)
"""
STEPS = [f"{number} {(number - 1) // 3} {number % 3 == 0}" for number in range(1, 7)]
TORCHRUN = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.mark.core
@pytest.mark.parametrize("launcher", [["python"], TORCHRUN], ids=lambda words: words[0])
def test_same_command_resumes_with_no_agent_and_then_has_nothing_left_to_do(launcher):
    first, second, third = (run(*launcher, write("t.py", LOOP)) for _ in range(3))
    assert (first.status, "not requeued" in first.err) == (1, True), first.err
    assert (first.out + succeeded(second).out).splitlines() == STEPS
    assert (succeeded(third).out, "not exact" in second.err) == ("", False)


def test_changed_world_and_a_stream_that_changes_each_get_one_line():
    ddplaunch("--nproc-per-node=2", write("t.py", LOOP), "changes")
    result = succeeded(ddplaunch("--nproc-per-node=3", "t.py", "changes"))
    assert sorted(re.findall(r"not exact: (\w+ \w+ \w+)", result.err)) == [
        "it was saved",
        "the stream of",
    ]
    assert re.search(r"loading from \S+saved, which run \w+ saved at step 2", result.err)


def test_wrong_arguments_are_named():
    script = """
        import torch, ddplaunch
        for loader, named in ([1], {"lr": 0.1}), ([1], {"epochs": -1}), (iter([1]), {"epochs": 2}):
            try:
                ddplaunch.resumable(loader, "saved", **named)
            except ddplaunch.LaunchError as error:
                print(error)
        list(ddplaunch.resumable([1], "saved", model=torch.nn.Linear(1, 1)))
        ddplaunch.resumable([1], "saved", network=torch.nn.Linear(1, 1))
    """
    result = run("python", write("t.py", script))
    fixes = [line.rpartition(". ")[2][:14] for line in result.out.splitlines()]
    assert fixes == ["Give it object", "Give a whole n", "Give it the lo"]
    assert result.err.endswith("Give it the same objects, or name a new folder.\n")
    assert os.path.exists("saved/checkpoint-00000001.pt")
