"""Save and load a checkpoint: rank 0's state, and a part for each rank whose state differs."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import torch

from ddplaunch.base.errors import LaunchError, say
from ddplaunch.comms.protocol import ProgressSample
from ddplaunch.rank import agent_pipe
from ddplaunch.rank.api import peers, stores
from ddplaunch.rank.saves import differences, files, ownership

# Each save gets a new name: NFS clients may go on seeing the old file behind a reused name.
_NAME = re.compile(r"checkpoint-\d{8}\.pt")
_KEPT = 2
# These classes are given by name, as their modules have moved.
_SHARDED = {"DTensor", "ShardedTensor", "FlatParameter"}
_SAVED = ProgressSample(False, False, 0, 0, saving_s=0.001)  # Sampling may miss a short save.
_ALL_SAVE = "save_checkpoint/by all"
# Rank 0 gives the others so long to show that they save too. One that comes later adds its part.
_FIRST_SAVE_S, _USUAL_SAVERS_S = 1, 10


def save_checkpoint(state: object, folder: str | os.PathLike[str]) -> None:
    """Write `state` to a new checkpoint in `folder`, whole or not at all.

    What the ranks' states share is written once. The newest two checkpoints are kept.
    """
    job = peers.find()
    if shard := find_shard(state):
        raise LaunchError(
            f"{shard}, of which each rank holds a part, and save_checkpoint cannot put those "
            "together. Use resumable(), or save sharded state with torch.distributed.checkpoint."
        )
    save(job, state, Path(folder))


def save(job: peers.Peers, state: object, folder: Path, by_all: bool = False) -> None:
    """Do a save. Unless it is known to be `by_all`, a script may have left it to rank 0 alone."""
    if peers.was_led_by_another():
        return
    key = job.next_key("save_checkpoint")
    if job.rank:
        job.store.set(_ALL_SAVE, "")
        job.store.set(f"{key}/came", "")
        stores.await_release(job.store, f"{key}/begun")
        _save_part(job, key, state, folder)
        stores.await_release(job.store, key, however_long=True)
        problem = job.store.get(f"{key}/problem").decode()
    else:
        stores.release(job.store, f"{key}/begun")
        try:
            problem = _problem_of(lambda: _save_main(job, key, state, folder, by_all), folder)
        except BaseException:
            for step in (f"{key}/planned", key):
                stores.release(job.store, step, "rank 0 failed inside save_checkpoint()")
            raise
        job.store.set(f"{key}/problem", problem.encode(errors="replace").decode())
        stores.release(job.store, f"{key}/planned")
        stores.release(job.store, key)
    if problem:
        raise LaunchError(problem)
    agent_pipe.tell(_SAVED)


def _problem_of(write: Callable[[], None], folder: Path) -> str:
    try:
        write()
    except OSError as error:
        return (
            f"cannot save a checkpoint in {folder} on {os.uname().nodename} ({error.strerror}); "
            "earlier ones are unharmed. Use a folder that you can write to, with room for it."
        )
    except LaunchError as error:
        return str(error)
    return ""


def _save_main(job: peers.Peers, key: str, state: object, folder: Path, by_all: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with ownership.writing(folder, _step_of(state)):
        earlier = _saved(folder)
        name = f"checkpoint-{int(earlier[-1][-11:-3]) + 1 if earlier else 1:08}.pt"
        for left in (*folder.glob(files.DRAFTS), *_parts(folder, name)):  # by a killed writer
            left.unlink(missing_ok=True)
        is_first = key.endswith("/1")
        may_differ = job.size > 1 and (by_all or is_first or job.store.check([_ALL_SAVE]))
        if may_differ:
            plan = json.dumps([name, differences.digests(state)])
            stores.put_large(job.store, f"{key}/plan", plan)
        stores.release(job.store, f"{key}/planned")
        draft = files.write_draft(state, folder)
        try:
            if may_differ and (by_all or _others_come(job, key)):
                stores.await_release(job.store, f"{key}/parts", however_long=True)
                stores.drop_large(job.store, f"{key}/plan")
                if job.store.check([f"{key}/failed"]):
                    raise LaunchError(job.store.get(f"{key}/failed").decode())
            draft.rename(folder / name)
        finally:
            draft.unlink(missing_ok=True)
        files.flush(folder)  # The new name must outlive a power cut before an old one goes.
        for old in earlier[: 1 - _KEPT]:
            for path in (folder / old, *_parts(folder, old)):
                path.unlink(missing_ok=True)


def _others_come(job: peers.Peers, key: str) -> bool:
    patience_s = _USUAL_SAVERS_S if job.store.check([_ALL_SAVE]) else _FIRST_SAVE_S
    return stores.appears(job.store, f"{key}/came", patience_s)


def _save_part(job: peers.Peers, key: str, state: object, folder: Path) -> None:
    def write() -> None:
        name, theirs = json.loads(stores.get_large(job.store, f"{key}/plan"))
        if part := differences.beyond(state, theirs):
            folder.mkdir(parents=True, exist_ok=True)
            files.write_draft(part, folder).rename(_part(folder, name, job.rank, job.size))
            files.flush(folder)

    stores.await_release(job.store, f"{key}/planned", however_long=True)
    problem = f"rank {job.rank} failed inside save_checkpoint(). See its error."
    try:
        problem = _problem_of(write, folder) if job.store.check([f"{key}/plan"]) else ""
    finally:
        if problem:
            job.store.set(f"{key}/failed", problem.encode(errors="replace").decode())
        if job.store.add(f"{key}/parts/count", 1) == job.size - 1:
            stores.release(job.store, f"{key}/parts")


def load_checkpoint(folder: str | os.PathLike[str], *, weights_only: bool = True) -> Any:
    """Return the newest whole state that this rank has saved in `folder`, or None.

    Every rank must call it. Tensors saved from a GPU arrive on this rank's device.
    `weights_only` is torch.load's.
    """
    return next(whole_states(peers.find(), Path(folder), weights_only), None)


def whole_states(
    job: peers.Peers, folder: Path, weights_only: bool, warns: bool = True
) -> Iterator[Any]:
    """Yield the states in `folder`, the newest first. All ranks must take the same number."""
    # Rank 0 chooses, since another node's listing of the folder may be out of date.
    listed, problem = job.gather("load_checkpoint", _list(folder) if job.rank == 0 else None)[0]
    if problem:
        raise LaunchError(problem)
    for name, parts in listed:
        if warns and job.rank == 0 and parts and f"-of-{job.size}." not in parts[0]:
            say(
                f"warning: the resume is not exact: {folder / name} has a state for each rank of "
                f"another world, so all {job.size} ranks get rank 0's"
            )
        state, damaged = _read_own(job, folder / name, parts, weights_only)
        if not (damaged := next(filter(None, job.gather("load_checkpoint", damaged)), "")):
            yield state
        elif name == listed[-1][0]:
            raise files.Damaged(Path(damaged))
        elif job.rank == 0:
            say(f"warning: {damaged} is damaged, so the checkpoint before it is loaded")


def _list(folder: Path) -> tuple[list[tuple[str, list[str]]], str]:
    """Return each checkpoint's name and those of its parts, and a problem if there is one."""
    try:
        names = _saved(folder)[::-1] if folder.exists() else []
        ownership.check_reading(folder, is_empty=not names)
        return [(name, [part.name for part in _parts(folder, name)]) for name in names], ""
    except OSError as error:
        fix = "Name the folder that save_checkpoint was given."
        return [], f"cannot list the checkpoints in {folder} ({error.strerror}). {fix}"
    except LaunchError as error:
        return [], str(error)


def _read_own(
    job: peers.Peers, path: Path, parts: list[str], weights_only: bool
) -> tuple[Any, str]:
    """Return this rank's state, or else the path of a damaged file."""
    own = _part(path.parent, path.name, job.rank, job.size)
    with contextlib.ExitStack() as stack:
        try:
            paths = [path, own] if own.name in parts else [path]
            opened = [stack.enter_context(each.open("rb")) for each in paths]
            mine = files.fingerprint(opened[0]), ""
        except OSError as error:
            mine = "", f"cannot read {error.filename} ({error.strerror})"
        found = job.gather("load_checkpoint", mine)
        for rank, (fingerprint, problem) in enumerate(found):
            if problem or fingerprint != found[0][0]:
                raise LaunchError(
                    f"rank {rank} {problem or f'and rank 0 see different files as {path}'}. "
                    "Keep checkpoints in one folder that every node can read."
                )
        try:
            state, *part = (
                files.read(file, each, peers.own_device(), weights_only)
                for file, each in zip(opened, paths, strict=True)
            )
        except files.Damaged as error:
            return None, str(error.path)
    return differences.applied(state, *part) if part else state, ""


def find_shard(value: object, where: str = "state", seen: set[int] | None = None) -> str | None:
    """Say where `value` holds a sharded tensor, if it does."""
    if kinds := _SHARDED & {kind.__name__ for kind in type(value).__mro__}:
        return f"{where} is a {min(kinds)}"
    if id(value) in (seen := set() if seen is None else seen):
        return None
    seen.add(id(value))
    items: list[tuple[str, object]] = []
    if isinstance(value, torch.nn.Module | torch.optim.Optimizer) or is_dataclass(value):
        items = [(f"{where}.{name}", item) for name, item in getattr(value, "__dict__", {}).items()]
    elif isinstance(value, Mapping | list | tuple):
        pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
        items = [(f"{where}[{key!r}]", item) for key, item in pairs]
    return next(filter(None, (find_shard(item, at, seen) for at, item in items)), None)


def _step_of(state: object) -> int | None:
    step = state.get("step") if isinstance(state, dict) else None
    return step if isinstance(step, int) else None


def _saved(folder: Path) -> list[str]:
    return sorted(filter(_NAME.fullmatch, os.listdir(folder)))


def _part(folder: Path, name: str, rank: object, size: object) -> Path:
    return folder / f"by-rank-{rank}-of-{size}.{name[:-3]}"


def _parts(folder: Path, name: str) -> list[Path]:
    return list(folder.glob(_part(folder, name, "*", "*").name))
